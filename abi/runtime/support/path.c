#include "support/path.h"

#include <errno.h>
#include <ferrule/kit/error.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { SHARED_BLOB_DIGITS = 64 };

static bool means_absent(int code) {
    return code == ENOENT || code == ENOTDIR || code == ENAMETOOLONG;
}

fr_status path_fail(const char *path, fr_error *error) {
    int code = errno;
    fr_status status = code == ENOMEM ? FR_OUT_OF_MEMORY : FR_BAD_FILE;
    char reason[128];
    return FR_FAIL(error, means_absent(code) ? FR_NOT_FOUND : status, "cannot read %s: %s", path,
                   strerror_r(code, reason, sizeof reason));
}

fr_status path_kind_of(const char *path, path_kind *kind, fr_error *error) {
    struct stat status;
    *kind = PATH_ABSENT;
    if (stat(path, &status) != 0) {
        return means_absent(errno) ? FR_OK : path_fail(path, error);
    }
    *kind = S_ISDIR(status.st_mode) ? PATH_FOLDER : PATH_FILE;
    return FR_OK;
}

char *path_join(const char *folder, const char *name) {
    char *path = malloc(strlen(folder) + strlen(name) + 2);
    if (path) {
        stpcpy(stpcpy(stpcpy(path, folder), "/"), name);
    }
    return path;
}

fr_status path_resolve(const char *path, char **resolved, fr_error *error) {
    *resolved = realpath(path, NULL);
    return *resolved ? FR_OK : path_fail(path, error);
}

static bool stays_inside(const char *name) {
    for (const char *part = name; *part; part += strspn(part, "/")) {
        size_t size = strcspn(part, "/");
        if (size == 0 || (size == 2 && part[0] == '.' && part[1] == '.')) {
            return false;
        }
        part += size;
    }
    return true;
}

static bool lies_in(const char *path, const char *folder) {
    size_t length = strcmp(folder, "/") == 0 ? 0 : strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

/* One of a repository's own, or of the store that repositories share. */
static bool is_hub_blob(const char *path) {
    return fnmatch("*/models--*/blobs/*", path, 0) == 0 ||
           (fnmatch("*/blobs/[0-9a-f][0-9a-f]/*", path, 0) == 0 &&
            strspn(strrchr(path, '/') + 1, "0123456789abcdef") == SHARED_BLOB_DIGITS);
}

static fr_status check_links(const char *folder, const char *path, fr_error *error) {
    char *root;
    char *target;
    FR_TRY(path_resolve(folder, &root, error));
    fr_status status = path_resolve(path, &target, error);
    if (status == FR_OK && !lies_in(target, root) && !is_hub_blob(target)) {
        status = FR_FAIL(error, FR_BAD_FILE,
                         "%s is a link that leads out of the model's folder, to %s; put a copy or "
                         "a hard link in its place",
                         path, target);
    }
    free(root);
    free(target);
    return status;
}

fr_status path_inside(const char *folder, const char *name, char **path, bool *is_file,
                      fr_error *error) {
    if (!(*path = path_join(folder, name))) {
        return FR_FAIL_MEMORY(error);
    }
    if (!stays_inside(name)) {
        return FR_FAIL(error, FR_BAD_FILE, "the path \"%s\" leads out of the model's folder", name);
    }
    path_kind kind;
    FR_TRY(path_kind_of(*path, &kind, error));
    if (is_file) {
        *is_file = kind == PATH_FILE;
    }
    return kind == PATH_ABSENT ? FR_OK : check_links(folder, *path, error);
}

fr_status folder_has_file(const char *folder, const char *name, bool *has_file, fr_error *error) {
    char *path;
    fr_status status = path_inside(folder, name, &path, has_file, error);
    free(path);
    return status;
}
