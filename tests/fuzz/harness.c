#include "harness.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static fr_runtime *runtime;

void broken_promise(const char *promise) {
    (void)fprintf(stderr, "not true: %s\n", promise);
    abort();
}

bool succeeded(fr_status status, const fr_error *error) {
    REQUIRE(status == FR_OK || (error->status == status && error->message[0]));
    return status == FR_OK;
}

fr_runtime *shared_runtime(void) { return runtime; }

void write_file(const char *path, span content, size_t least_size) {
    unlink(path); /* ext4 would write a truncated file through to the disk */
    int file = open(path, O_WRONLY | O_CREAT, 0600);
    REQUIRE(write(file, content.data, content.size) == (ssize_t)content.size);
    REQUIRE(least_size <= content.size || ftruncate(file, (off_t)least_size) == 0);
    close(file);
}

bool exists(const char *path) { return access(path, F_OK) == 0; }

span next_part(span *rest) {
    span part = span_between(*rest, 0, strnlen(rest->data, rest->size));
    *rest = span_from(*rest, part.size + (part.size < rest->size));
    return part;
}

/* libFuzzer's own limit is in wall time, which means little on a busy machine. */
static void end_run(int signal_number) {
    (void)signal_number;
    (void)raise(SIGUSR1);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) { /* NOLINT(readability-non-const-parameter) */
    (void)argc;
    (void)argv;
    const char *parent = getenv("TMPDIR");
    char folder[] = "ferrule-fuzz-XXXXXX";
    REQUIRE(chdir(parent ? parent : "/tmp") == 0 && mkdtemp(folder) && chdir(folder) == 0);
    REQUIRE(sigaction(SIGXCPU, &(struct sigaction){.sa_handler = end_run}, NULL) == 0);
    REQUIRE(fr_runtime_create(FR_ABI_VERSION, NULL, &runtime, NULL) == FR_OK);
    return 0;
}
