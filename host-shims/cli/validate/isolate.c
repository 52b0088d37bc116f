#include "validate/isolate.h"

#include "clock.h"
#include "terminal.h"

#include <errno.h>
#include <ferrule/kit/error.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

void *new_shared_memory(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return allocated(memory == MAP_FAILED ? NULL : memory);
}

void outcome_announce(outcome *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(out->activity, sizeof out->activity, format, arguments);
    va_end(arguments);
    out->heartbeats++;
}

fr_status outcome_fail(outcome *out, const char *cause, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(out->result.message, sizeof out->result.message, format, arguments);
    va_end(arguments);
    (void)snprintf(out->cause, sizeof out->cause, "%s", cause);
    return out->result.status = CHECK_FAILED;
}

static _Noreturn void be_the_child(isolated_work *work, const void *context, pid_t parent,
                                   outcome *out) {
    /* A child that hangs must not outlive the command, nor a plugin print into the report. */
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent ||
        dup2(STDERR_FILENO, STDOUT_FILENO) < 0) {
        _exit(EXIT_FAILURE);
    }
    out->result.status = work(context, out);
    out->finished = true;
    (void)fflush(stdout);
    _exit(EXIT_SUCCESS);
}

/* False if the child had to be killed. */
static bool await_child(pid_t child, outcome *out, double time_limit, int *wait_status) {
    static const struct timespec poll_interval = {.tv_nsec = 2000000};
    /* A longer gap between two polls means that both processes were suspended. */
    static const double longest_gap = 0.25;
    unsigned heard = 0;
    for (double silence = 0; silence < time_limit;) {
        double before = monotonic_seconds();
        if (waitpid(child, wait_status, WNOHANG) == child) {
            return true;
        }
        nanosleep(&poll_interval, NULL);
        unsigned heartbeats = out->heartbeats;
        silence =
            heartbeats != heard ? 0 : silence + fmin(monotonic_seconds() - before, longest_gap);
        heard = heartbeats;
    }
    kill(child, SIGKILL);
    waitpid(child, wait_status, 0);
    return false;
}

static const char *signal_name(int number) {
    static const char *const names[] = {
        [SIGABRT] = "SIGABRT", [SIGBUS] = "SIGBUS",   [SIGFPE] = "SIGFPE",   [SIGILL] = "SIGILL",
        [SIGKILL] = "SIGKILL", [SIGPIPE] = "SIGPIPE", [SIGSEGV] = "SIGSEGV", [SIGSYS] = "SIGSYS",
        [SIGTERM] = "SIGTERM", [SIGTRAP] = "SIGTRAP",
    };
    bool known = (size_t)number < sizeof names / sizeof *names && names[number];
    return known ? names[number] : "a signal";
}

static void explain_signal(int number, outcome *out) {
    const char *cause =
        number == SIGKILL
            ? "The machine ran out of memory."
            : "An assertion failed, a layer's signature does not match its function's parameters, "
              "or the layer goes outside its rows, width or scratch.";
    outcome_fail(out, cause, "it died of %s (%s) while %s", signal_name(number), strsignal(number),
                 out->activity);
}

static void explain_end(bool in_time, int wait_status, double time_limit, outcome *out) {
    /* The plugin could have written anywhere in it. */
    out->result.message[sizeof out->result.message - 1] = '\0';
    out->cause[sizeof out->cause - 1] = '\0';
    out->activity[sizeof out->activity - 1] = '\0';
    if (!in_time) {
        outcome_fail(out,
                     "A loop or a wait in the plugin never ends. If the model is only slow, raise "
                     "--time-limit or lower --max-context.",
                     "it passed the time limit of %g s while %s", time_limit, out->activity);
    } else if (WIFSIGNALED(wait_status)) {
        explain_signal(WTERMSIG(wait_status), out);
    } else if (!out->finished) {
        outcome_fail(out,
                     "The plugin calls exit. Use fr_refuse, or return an error from the layer.",
                     "it exited with status %d while %s", WEXITSTATUS(wait_status), out->activity);
    }
}

fr_status run_isolated(isolated_work *work, const void *context, double time_limit, outcome *out,
                       fr_error *error) {
    /* If our own parent left it ignored, the child's status would be lost. */
    (void)signal(SIGCHLD, SIG_DFL);
    (void)fflush(stdout);
    outcome *shared = new_shared_memory(sizeof *shared);
    outcome_announce(shared, "starting");
    pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0) {
        be_the_child(work, context, parent, shared);
    }
    fr_status status = FR_OK;
    if (child < 0) {
        status = FR_FAIL(error, FR_OUT_OF_MEMORY, "cannot start a process: %s", strerror(errno));
    } else {
        int wait_status = 0;
        bool in_time = await_child(child, shared, time_limit, &wait_status);
        explain_end(in_time, wait_status, time_limit, shared);
        memcpy(out, shared, sizeof *out);
    }
    munmap(shared, sizeof *shared);
    return status;
}
