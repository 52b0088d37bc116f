#include "output.h"

#include "hub/files.h"
#include "input.h"
#include "terminal.h"

#include <errno.h>
#include <ferrule/kit/error.h>
#include <ftw.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static volatile sig_atomic_t interrupted;

static void note_interrupt(int number) { interrupted = number; }

static fr_status check_absent(const output *self, fr_error *error) {
    struct stat facts;
    return lstat(self->target, &facts) == 0
               ? FR_FAIL(error, FR_BAD_FILE, "%s exists already, and is never overwritten",
                         self->target)
               : FR_OK;
}

fr_status output_choose(output *self, const char *target, fr_error *error) {
    size_t length = strlen(target);
    while (length > 1 && target[length - 1] == '/') {
        length--;
    }
    FR_TRY(format_path(self->target, error, "%.*s", (int)length, target));
    return check_absent(self, error);
}

fr_status output_begin(output *self, fr_error *error) {
    static const int stops[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof stops / sizeof *stops; i++) {
        if (signal(stops[i], note_interrupt) == SIG_IGN) { /* as under nohup */
            (void)signal(stops[i], SIG_IGN);
        }
    }
    (void)signal(SIGXFSZ, SIG_IGN);
    char partial[PATH_MAX];
    FR_TRY(format_path(partial, error, "%s.partial-XXXXXX", self->target));
    if (!mkdtemp(partial)) {
        return fail_with_errno("create", self->target, error);
    }
    memcpy(self->partial, partial, sizeof partial);
    mode_t mask = umask(0);
    umask(mask);
    (void)chmod(partial, 0777 & ~mask); /* mkdtemp makes it private */
    return FR_OK;
}

fr_status output_commit(output *self, fr_error *error) {
    /* If another program wins a race for the name, rename can replace only an empty folder. */
    FR_TRY(check_absent(self, error));
    if (rename(self->partial, self->target) != 0) {
        return fail_with_errno("create", self->target, error);
    }
    self->partial[0] = '\0';
    return FR_OK;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

void output_end(output *self) {
    if (self->file) {
        (void)fclose(self->file);
    }
    if (self->partial[0] && nftw(self->partial, remove_entry, 8, FTW_DEPTH | FTW_PHYS) != 0) {
        print_notice("warning: cannot remove %s: %s", self->partial, strerror(errno));
    }
}

fr_status output_open(output *self, const char *name, fr_error *error) {
    char path[PATH_MAX];
    int descriptor;
    FR_TRY(format_path(self->path, error, "%s/%s", self->target, name));
    FR_TRY(format_path(path, error, "%s/%s", self->partial, name));
    if (path_exists(path)) { /* two names that differ in case, on some file systems */
        return FR_FAIL(error, FR_BAD_FILE, "%s would be written twice", self->path);
    }
    FR_TRY(open_or_create(path, &descriptor, error));
    self->file = allocated(fdopen(descriptor, "w"));
    return FR_OK;
}

fr_status output_write(output *self, const void *data, size_t size, fr_error *error) {
    if (interrupted) {
        return FR_FAIL(error, FR_WRONG_STATE, "interrupted; %s was not made", self->target);
    }
    return fwrite(data, 1, size, self->file) == size ? FR_OK
                                                     : fail_with_errno("write", self->path, error);
}

fr_status output_close(output *self, fr_error *error) {
    if (fflush(self->file) != 0 || (fsync(fileno(self->file)) != 0 && errno != EINVAL)) {
        return fail_with_errno("write", self->path, error);
    }
    int failed = fclose(self->file);
    self->file = NULL;
    return failed ? fail_with_errno("write", self->path, error) : FR_OK;
}

static fr_status write_whole(output *self, const char *name, const char *data, size_t size,
                             const char *ending, fr_error *error) {
    FR_TRY(output_open(self, name, error));
    FR_TRY(output_write(self, data, size, error));
    FR_TRY(output_write(self, ending, strlen(ending), error));
    return output_close(self, error);
}

fr_status output_text(output *self, const char *name, const char *text, fr_error *error) {
    return write_whole(self, name, text, strlen(text), "", error);
}

fr_status output_copy(output *self, const char *name, const char *folder, const char *source,
                      fr_error *error) {
    char *data = NULL;
    size_t size = 0;
    fr_status status = read_file(folder, source, &data, &size, error);
    if (status == FR_OK) {
        status = write_whole(self, name, data, size, "", error);
    }
    free(data);
    return status;
}

fr_status output_json(output *self, const char *name, json_object *tree, fr_error *error) {
    int style = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    const char *text = allocated((char *)json_object_to_json_string_ext(tree, style));
    fr_status status = write_whole(self, name, text, strlen(text), "\n", error);
    json_object_put(tree);
    return status;
}
