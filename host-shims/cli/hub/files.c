#include "hub/files.h"

#include <errno.h>
#include <fcntl.h>
#include <ferrule/kit/error.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

fr_status format_path(char path[PATH_MAX], fr_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    return size < 0 || size >= PATH_MAX
               ? FR_FAIL(error, FR_INVALID_ARGUMENT, "a path is too long: %.200s...", path)
               : FR_OK;
}

fr_status fail_with_errno(const char *action, const char *path, fr_error *error) {
    return FR_FAIL(error, FR_BAD_FILE, "cannot %s %s: %s", action, path, strerror(errno));
}

bool path_exists(const char *path) { return access(path, F_OK) == 0; }

bool is_inner_path(const char *name) {
    for (;;) {
        size_t size = strcspn(name, "/");
        if (size <= 2 && strspn(name, ".") == size) {
            return false; /* empty, "." or ".." */
        }
        if (!name[size]) {
            return true;
        }
        name += size + 1;
    }
}

void read_first_line(const char *path, char *line, int capacity) {
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, capacity, file)) {
        line[0] = '\0';
    }
    line[strcspn(line, "\r\n")] = '\0';
    if (file) {
        (void)fclose(file);
    }
}

static fr_status make_parents(const char *path, fr_error *error) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        char folder[PATH_MAX];
        FR_TRY(format_path(folder, error, "%.*s", (int)(slash - path), path));
        if (mkdir(folder, 0777) != 0 && errno != EEXIST) {
            return fail_with_errno("create", folder, error);
        }
    }
    return FR_OK;
}

fr_status open_or_create(const char *path, int *descriptor, fr_error *error) {
    FR_TRY(make_parents(path, error));
    *descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    return *descriptor < 0 ? fail_with_errno("write", path, error) : FR_OK;
}

static int write_text(const char *text, const char *path) {
    FILE *file = fopen(path, "wxe");
    if (!file) {
        return -1;
    }
    bool written = fputs(text, file) >= 0;
    return fclose(file) == 0 && written ? 0 : -1;
}

static fr_status replace(const char *path, int (*create)(const char *, const char *),
                         const char *content, fr_error *error) {
    char temporary[PATH_MAX];
    FR_TRY(format_path(temporary, error, "%s.%d.tmp", path, getpid()));
    FR_TRY(make_parents(path, error));
    unlink(temporary);
    if (create(content, temporary) != 0 || rename(temporary, path) != 0) {
        fr_status status = fail_with_errno("write", path, error);
        unlink(temporary);
        return status;
    }
    return FR_OK;
}

fr_status replace_with_text(const char *path, const char *text, fr_error *error) {
    return replace(path, write_text, text, error);
}

fr_status replace_with_link(const char *path, const char *target, fr_error *error) {
    return replace(path, symlink, target, error);
}
