#include "hub/gguf.h"

#include "hub/files.h"
#include "terminal.h"
#include "tree.h"

#include <ferrule/kit/error.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define EXTENSION ".gguf"
#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"
#define FIRST_OF "-00001-of-"

enum { DIGITS = 5, PART_SUFFIX_LENGTH = sizeof FIRST_OF - 1 + DIGITS + sizeof EXTENSION - 1 };

static const char *base_name(const char *file) {
    const char *slash = strrchr(file, '/');
    return slash ? slash + 1 : file;
}

static bool is_part(const char *file) {
    return fnmatch("*-" NUMBER "-of-" NUMBER EXTENSION, file, 0) == 0;
}

/* Of the name without its extension, and without a part's number. */
static size_t stem_length(const char *file) {
    return strlen(file) - (is_part(file) ? PART_SUFFIX_LENGTH : strlen(EXTENSION));
}

/* Projectors and drafting heads lie beside a model, with the same tags. */
static bool is_model(const char *file) {
    return fnmatch("*" EXTENSION, file, 0) == 0 && !strstr(base_name(file), "mmproj") &&
           strncmp(base_name(file), "mtp-", 4) != 0 &&
           (!is_part(file) || strncmp(file + stem_length(file), FIRST_OF, strlen(FIRST_OF)) == 0);
}

static bool has_tag(const char *file, const char *tag) {
    const char *name = base_name(file);
    if (stem_length(name) < strlen(tag)) {
        return false;
    }
    const char *end = name + stem_length(name) - strlen(tag);
    return strncasecmp(end, tag, strlen(tag)) == 0 && (end == name || strchr("-._", end[-1]));
}

static fr_status refuse(const repository *source, const json_object *models,
                        const json_object *tagged, fr_error *error) {
    char *names = tree_join(tree_length(tagged) ? tagged : models);
    fr_status status =
        tree_length(tagged)
            ? FR_FAIL(error, FR_NOT_FOUND,
                      "several files are tagged %s; put one's name in its place: %s", source->tag,
                      names)
            : FR_FAIL(error, FR_NOT_FOUND, "%s has no GGUF file tagged %s%s%s",
                      repository_copy_name(source), source->tag,
                      tree_length(models) ? "; it has " : "", tree_length(models) ? names : "");
    free(names);
    return status;
}

static fr_status choose(repository *source, const json_object *files, fr_error *error) {
    json_object *models = tree_new_list();
    json_object *tagged = tree_new_list();
    for (size_t i = 0; i < tree_length(files); i++) {
        const char *file = tree_text_at(files, i);
        if (!is_model(file)) {
            continue;
        }
        tree_append(models, allocated(json_object_new_string(file)));
        if (has_tag(file, source->tag) || strcmp(file, source->tag) == 0) {
            tree_append(tagged, allocated(json_object_new_string(file)));
        }
    }
    fr_status status = tree_length(tagged) == 1
                           ? format_path(source->file, error, "%s", tree_text_at(tagged, 0))
                           : refuse(source, models, tagged, error);
    json_object_put(models);
    json_object_put(tagged);
    return status;
}

static fr_status fetch_required(const repository *source, const char *file, fr_error *error) {
    bool found;
    FR_TRY(repository_fetch(source, file, &found, error));
    return found ? FR_OK
                 : FR_FAIL(error, FR_NOT_FOUND, "%s has no %s", repository_copy_name(source), file);
}

fr_status gguf_fetch(repository *source, fr_error *error) {
    json_object *files = tree_new_list();
    fr_status status = repository_list(source, files, error);
    if (status == FR_OK) {
        status = choose(source, files, error);
    }
    json_object_put(files);
    FR_TRY(status);
    const char *first = source->file;
    FR_TRY(fetch_required(source, first, error));
    size_t stem = stem_length(first);
    long parts = is_part(first) ? strtol(first + stem + strlen(FIRST_OF), NULL, 10) : 1;
    for (long part = 2; part <= parts; part++) {
        char file[PATH_MAX];
        FR_TRY(format_path(file, error, "%.*s-%05ld-of-%05ld" EXTENSION, (int)stem, first, part,
                           parts));
        FR_TRY(fetch_required(source, file, error));
    }
    return FR_OK;
}
