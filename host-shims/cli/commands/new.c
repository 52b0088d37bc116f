/* Copies the installed starter project, with a new name in the place of its own. */
#include "hub/files.h"
#include "input.h"
#include "output.h"
#include "session.h"
#include "terminal.h"

#include <ctype.h>
#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAME_LENGTH = 64 };

static const char placeholder[] = "starter";

static const char *const files[] = {
    ".gitignore",
    "CMakeLists.txt",
    "README.md",
    "starter.c",
    "model/config.json",
    "model/tokenizer.json",
    "model/tokenizer_config.json",
    NULL,
};

/* The name goes unquoted into CMake, C strings, JSON and shell commands. */
static fr_status check_name(const char *name, fr_error *error) {
    bool fits = isalpha((unsigned char)*name) && strlen(name) <= MAX_NAME_LENGTH;
    for (const char *each = name; fits && *each; each++) {
        fits = isalnum((unsigned char)*each) || strchr("_-", *each);
    }
    return fits ? FR_OK
                : FR_FAIL(error, USAGE_ERROR,
                          "\"%.200s\" cannot name a plugin: start with a letter, and use at most "
                          "%d of A-Z, a-z, 0-9, _ and -",
                          name, MAX_NAME_LENGTH);
}

/* The caller frees the result. */
static char *renamed(const char *text, const char *name) {
    char *result = NULL;
    size_t size;
    FILE *stream = allocated(open_memstream(&result, &size));
    for (const char *found; (found = strstr(text, placeholder));
         text = found + strlen(placeholder)) {
        (void)fprintf(stream, "%.*s%s", (int)(found - text), text, name);
    }
    (void)fputs(text, stream);
    return allocated(fclose(stream) == 0 ? result : NULL);
}

static fr_status copy_file(output *out, const char *starter, const char *file, const char *name,
                           fr_error *error) {
    char source[PATH_MAX];
    char *original = NULL;
    size_t size;
    FR_TRY(format_path(source, error, "%s/%s", starter, file));
    fr_status status = read_path(source, &original, &size, error);
    if (status == FR_OK) {
        char *path = renamed(file, name);
        char *text = renamed(original, name);
        status = output_text(out, path, text, error);
        free(text);
        free(path);
    }
    free(original);
    return status;
}

static fr_status write_project(output *out, const char *lib, const char *name, fr_error *error) {
    char starter[PATH_MAX];
    FR_TRY(format_path(starter, error, "%s/" STARTER_FOLDER, lib));
    FR_TRY(output_choose(out, name, error));
    FR_TRY(output_begin(out, error));
    for (const char *const *file = files; *file; file++) {
        FR_TRY(copy_file(out, starter, *file, name, error));
    }
    return output_commit(out, error);
}

static void print_result(const command_line *line, const char *name) {
    if (tree_bool(line->flags, "json")) {
        json_object *result = tree_new_map();
        tree_set_text(result, "folder", name);
        tree_print(result);
        json_object_put(result);
    } else {
        printf("Wrote ./%s. To build and test it:\n\n"
               "    cd %s\n"
               "    cmake -S . -B build && cmake --build build && ctest --test-dir build\n",
               name, name);
    }
}

static fr_status start_project(const command_line *line, fr_error *error) {
    const char *name = tree_text_at(line->operands, 0);
    json_object *runtime = NULL;
    FR_TRY(check_name(name, error));
    FR_TRY(describe_runtime(line, &runtime, error));
    output out = {0};
    const char *lib = tree_text(tree_get(runtime, "paths"), "lib");
    fr_status status = write_project(&out, lib, name, error);
    output_end(&out);
    json_object_put(runtime);
    if (status == FR_OK) {
        print_result(line, name);
    }
    return status;
}

const command new_command = {
    .name = "new",
    .operands = "NAME",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Start a plugin, as a CMake project in ./NAME",
    .run = start_project,
};
