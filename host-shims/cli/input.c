#include "input.h"

#include "hub/files.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_FILE_SIZE = 1 << 28, SHARED_BLOB_DIGITS = 64 };

/* A broken link counts, so that reading it fails and it is not passed over. */
bool has_file(const char *folder, const char *name) {
    char path[PATH_MAX];
    struct stat facts;
    return format_path(path, NULL, "%s/%s", folder, name) == FR_OK && lstat(path, &facts) == 0;
}

static bool may_lead_to(const char *target, const char *root) {
    size_t length = strcmp(root, "/") == 0 ? 0 : strlen(root);
    return (strncmp(target, root, length) == 0 && target[length] == '/') ||
           fnmatch("*/models--*/blobs/*", target, 0) == 0 ||
           (fnmatch("*/blobs/[0-9a-f][0-9a-f]/*", target, 0) == 0 &&
            strspn(basename(target), "0123456789abcdef") == SHARED_BLOB_DIGITS);
}

fr_status find_inside(const char *folder, const char *name, char path[PATH_MAX], fr_error *error) {
    char root[PATH_MAX];
    char target[PATH_MAX];
    FR_TRY(format_path(path, error, "%s/%s", folder, name));
    if (!realpath(folder, root) || !realpath(path, target)) {
        return fail_with_errno("read", path, error);
    }
    return may_lead_to(target, root)
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE,
                         "%s is a link that leads out of the model's folder, to %s; put a copy or "
                         "a hard link in its place",
                         path, target);
}

fr_status read_path(const char *path, char **data, size_t *size, fr_error *error) {
    struct stat facts;
    if (stat(path, &facts) != 0) {
        return fail_with_errno("read", path, error);
    }
    if (!S_ISREG(facts.st_mode) || facts.st_size > MAX_FILE_SIZE) {
        return FR_FAIL(error, FR_BAD_FILE, "%s is not a file of at most 256 MiB", path);
    }
    FILE *file = fopen(path, "re");
    if (!file) {
        return fail_with_errno("read", path, error);
    }
    *data = allocated(calloc((size_t)facts.st_size + 1, 1));
    *size = fread(*data, 1, (size_t)facts.st_size, file);
    fr_status status = ferror(file) ? fail_with_errno("read", path, error) : FR_OK;
    (void)fclose(file);
    return status;
}

fr_status read_file(const char *folder, const char *name, char **data, size_t *size,
                    fr_error *error) {
    char path[PATH_MAX];
    FR_TRY(find_inside(folder, name, path, error));
    return read_path(path, data, size, error);
}

const char *skip_mark(const char *text) {
    return strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? text + 3 : text;
}

fr_status parse_map(const char *text, size_t size, const char *where, json_object **map,
                    fr_error *error) {
    const char *start = skip_mark(text);
    size -= (size_t)(start - text);
    if (strlen(start) < size) {
        return FR_FAIL(error, FR_BAD_FILE, "%s is not JSON in UTF-8: it holds a NUL byte", where);
    }
    json_tokener *tokener = allocated(json_tokener_new());
    json_tokener_set_flags(tokener, JSON_TOKENER_VALIDATE_UTF8);
    *map = json_tokener_parse_ex(tokener, start, (int)size + 1);
    enum json_tokener_error fault = json_tokener_get_error(tokener);
    size_t end = json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);
    if (fault != json_tokener_success || end < size) {
        return FR_FAIL(error, FR_BAD_FILE, "%s is not JSON: %s at byte %zu", where,
                       fault ? json_tokener_error_desc(fault) : "more text follows", end);
    }
    return is_map(*map) ? FR_OK : FR_FAIL(error, FR_BAD_FILE, "%s is not a JSON object", where);
}

fr_status read_map(const char *folder, const char *name, json_object **map, fr_error *error) {
    char path[PATH_MAX];
    char *text = NULL;
    size_t size = 0;
    FR_TRY(find_inside(folder, name, path, error));
    fr_status status = read_path(path, &text, &size, error);
    if (status == FR_OK && text) {
        status = parse_map(text, size, path, map, error);
    }
    free(text);
    return status;
}

char *last_part(const char *folder) {
    char *path = allocated(strdup(folder));
    for (size_t end = strlen(path); end > 1 && path[end - 1] == '/'; end--) {
        path[end - 1] = '\0';
    }
    char *name = allocated(strdup(basename(path)));
    free(path);
    return name;
}

bool is_map(const json_object *value) { return json_object_is_type(value, json_type_object); }

bool is_list(const json_object *value) { return json_object_is_type(value, json_type_array); }

bool is_text(const json_object *value) { return json_object_is_type(value, json_type_string); }

bool is_integer_in(const json_object *value, int64_t least, int64_t most) {
    int64_t integer = json_object_get_int64(value);
    bool is_whole = json_object_is_type(value, json_type_int) ||
                    (json_object_is_type(value, json_type_double) &&
                     json_object_get_double(value) == (double)integer);
    return is_whole && integer >= least && integer <= most;
}

fr_status located(fr_status status, const char *where, fr_error *error) {
    if (status == FR_OK) {
        return FR_OK;
    }
    fr_error cause = *error;
    return FR_FAIL(error, status, "%s: %s", where, cause.message);
}
