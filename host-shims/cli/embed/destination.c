#include "embed/destination.h"

#include "hub/files.h"

#include <ferrule/kit/error.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static char target[PATH_MAX];  /* with links followed */
static char partial[PATH_MAX]; /* empty if the path is written directly */

static void remove_and_stop(int number) {
    (void)unlink(partial);
    (void)signal(number, SIG_DFL);
    (void)raise(number);
}

static void remove_if_stopped(void) {
    static const int stops[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof stops / sizeof *stops; i++) {
        if (signal(stops[i], remove_and_stop) == SIG_IGN) { /* as under nohup */
            (void)signal(stops[i], SIG_IGN);
        }
    }
    (void)signal(SIGXFSZ, SIG_IGN);
}

/* As through /dev/stdout. Whoever holds that file open would not see a new one. */
static bool is_standard_output(const struct stat *facts) {
    struct stat standard;
    return fstat(STDOUT_FILENO, &standard) == 0 && standard.st_dev == facts->st_dev &&
           standard.st_ino == facts->st_ino;
}

fr_status destination_open(const char *path, FILE **file, fr_error *error) {
    struct stat old;
    bool is_new = lstat(path, &old) != 0;
    bool replaces = !is_new && stat(path, &old) == 0 && S_ISREG(old.st_mode) &&
                    !is_standard_output(&old) && realpath(path, target);
    if (is_new) {
        FR_TRY(format_path(target, error, "%s", path));
    }
    if (is_new || replaces) {
        FR_TRY(format_path(partial, error, "%s.%ld.partial", target, (long)getpid()));
        remove_if_stopped();
    }
    *file = fopen(partial[0] ? partial : path, "we");
    if (!*file) {
        return fail_with_errno("write", path, error);
    }
    if (replaces) {
        (void)fchmod(fileno(*file), old.st_mode & 0777); /* not every file system can */
    }
    return FR_OK;
}

fr_status destination_close(const char *path, FILE *file, fr_status status, fr_error *error) {
    if (fclose(file) != 0 && status == FR_OK) {
        status = fail_with_errno("write", path, error);
    }
    if (partial[0] && status == FR_OK && rename(partial, target) != 0) {
        status = fail_with_errno("write", path, error);
    }
    if (partial[0] && status != FR_OK) {
        (void)unlink(partial);
    }
    return status;
}
