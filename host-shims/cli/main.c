#include "command.h"
#include "terminal.h"

#include <errno.h>
#include <ferrule/kit/error.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_USAGE = 2 };

static const command *const commands[] = {
    &run_command,      &embed_command, &inspect_command,
    &validate_command, &bench_command, &compose_command,
    &download_command, &new_command,   &plugins_command,
    &path_command,     NULL,
};

/* The Python package installs a program ferrule-NAME for each of these. */
static const command python_commands[] = {
    {.name = "chat", .summary = "Talk with a model"},
    {.name = "serve", .summary = "Serve a model over an OpenAI-compatible HTTP API"},
    {0},
};

static void print_overview(FILE *stream) {
    (void)fputs("Usage: ferrule COMMAND [FLAGS] ...\n\n", stream);
    for (const command *const *each = commands; *each; each++) {
        (void)fprintf(stream, "  %-10s%s\n", (*each)->name, (*each)->summary);
    }
    for (const command *each = python_commands; each->name; each++) {
        (void)fprintf(stream, "  %-10s%s\n", each->name, each->summary);
    }
    (void)fputs("\nA MODEL is a folder, a GGUF file or a Hugging Face name.\n"
                "Any other COMMAND runs the program ferrule-COMMAND from the PATH.\n"
                "See also ferrule COMMAND --help, and --version.\n",
                stream);
}

/* Returns only if the program cannot be started. */
static fr_status hand_over(char **words, fr_error *error) {
    const char *name = words[0];
    char program[NAME_MAX + 1];
    /* With a slash, execvp would not search the PATH but run a file under the current folder. */
    if (!strchr(name, '/') &&
        snprintf(program, sizeof program, "ferrule-%s", name) < (int)sizeof program) {
        words[0] = program;
        execvp(program, words);
        words[0] = (char *)name;
        /* A folder on the PATH that cannot be searched gives EACCES too. */
        if (errno != ENOENT && errno != ENOTDIR && errno != EACCES) {
            return FR_FAIL(error, FR_BAD_FILE, "cannot run %s: %s", program, strerror(errno));
        }
    }
    for (const command *each = python_commands; each->name; each++) {
        if (strcmp(each->name, name) == 0) {
            return FR_FAIL(error, FR_NOT_FOUND,
                           "%s is not on the PATH; it comes with `pip install '.[serve]'` in "
                           "Ferrule's source folder",
                           program);
        }
    }
    return FR_FAIL(error, USAGE_ERROR,
                   "unknown command \"%s\", and no program ferrule-%s is on the PATH", name, name);
}

static const command *find_command(const char *name) {
    const command *const *each = commands;
    while (*each && strcmp((*each)->name, name) != 0) {
        each++;
    }
    return *each;
}

static fr_status run_other(char **words, fr_error *error) {
    const char *word = words[0];
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        print_overview(stdout);
        return FR_OK;
    }
    if (strcmp(word, "--version") == 0) {
        uint32_t abi = fr_abi_version();
        printf("ferrule %s (ABI %u.%u)\n", FERRULE_VERSION, abi >> 16, abi & 0xffff);
        return FR_OK;
    }
    if (word[0] == '-') {
        return FR_FAIL(error, USAGE_ERROR, "the command comes first, before %s", word);
    }
    return hand_over(words, error);
}

int main(int count, char **words) {
    if (count < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    fr_error error = {0};
    const command *chosen = find_command(words[1]);
    fr_status status = chosen ? command_execute(chosen, count - 1, words + 1, &error)
                              : run_other(words + 1, &error);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == FR_OK) {
        status = FR_FAIL(&error, FR_BAD_FILE, "cannot write the output: %s", strerror(errno));
    }
    if (status == FR_OK) {
        return EXIT_SUCCESS;
    }
    if (error.message[0]) {
        print_notice("%s", error.message);
    }
    if (status != USAGE_ERROR) {
        return status == FR_INVALID_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
    }
    (void)fprintf(stderr, "See ferrule %s%s--help.\n", chosen ? chosen->name : "",
                  chosen ? " " : "");
    return EXIT_USAGE;
}
