#include "hub.h"

#include "errors.h"
#include "values.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static fr_status find_command(const fr_runtime *runtime, char path[PATH_MAX], fr_error *error) {
    fr_buffer msgpack;
    json_object *description;
    FR_TRY(fr_runtime_describe(runtime, &msgpack, error));
    FR_TRY(map_from_msgpack(&msgpack, &description, error));
    (void)snprintf(path, PATH_MAX, "%s/../bin/ferrule",
                   map_text(map_get(description, "paths"), "lib"));
    json_object_put(description);
    return FR_OK;
}

/* Returns an errno. Standard error is left to the command's notices, as it is to the server's log.
 */
static int spawn(const char *const *words, int output, pid_t *child) {
    posix_spawn_file_actions_t actions;
    int failure = posix_spawn_file_actions_init(&actions);
    if (failure) {
        return failure;
    }
    failure = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (!failure) {
        failure = posix_spawn(child, words[0], &actions, NULL, (char *const *)words, environ);
    }
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

static fr_status run(const char *const *words, json_object **answer, fr_error *error) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        return FR_FAIL(error, FR_WRONG_STATE, "cannot make a pipe: %s", strerror(errno));
    }
    pid_t child;
    FILE *output = fdopen(ends[0], "r");
    int failure = output ? spawn(words, ends[1], &child) : ENOMEM;
    close(ends[1]);
    fr_status status =
        failure ? FR_FAIL(error, FR_NOT_FOUND, "cannot run %s: %s", words[0], strerror(failure))
                : map_read_stream(output, "`ferrule download`", answer, error);
    (void)(output ? fclose(output) : close(ends[0]));
    if (!failure) {
        (void)TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    }
    return status;
}

fr_status hub_download(const fr_runtime *runtime, const char *name, bool weights,
                       char folder[PATH_MAX], fr_error *error) {
    char command[PATH_MAX];
    FR_TRY(find_command(runtime, command, error));
    const char *whole[] = {command, "download", "--json", "--", name, NULL};
    const char *light[] = {command, "download", "--json", "--no-weights", "--", name, NULL};
    json_object *answer = NULL;
    if (run(weights ? whole : light, &answer, error) != FR_OK) {
        return blame(error, name);
    }
    (void)snprintf(folder, PATH_MAX, "%s", map_text(answer, "folder"));
    fr_status status =
        *folder ? FR_OK : FR_FAIL(error, FR_NOT_FOUND, "%s", map_text(answer, "error"));
    json_object_put(answer);
    return status;
}
