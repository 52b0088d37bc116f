/* A command declares its flags in a table, from which come both the parser and the help. */
#ifndef FERRULE_CLI_COMMAND_H
#define FERRULE_CLI_COMMAND_H

#include "tree.h"

/* A status beside the library's: the command line itself is wrong. */
enum { USAGE_ERROR = -1 };

typedef enum flag_kind {
    FLAG_SWITCH,
    FLAG_TEXT,
    FLAG_REAL,
    FLAG_COUNT, /* an int32 that is not negative */
    FLAG_UINT64,
    FLAG_TEXTS,  /* a list, with an item for each use of the flag */
    FLAG_COUNTS, /* a list, with commas between the items */
    FLAG_PAIRS,  /* a map, with KEY=VALUE for each use; a value that is not JSON is a string */
} flag_kind;

typedef struct flag {
    const char *name; /* NULL ends a table */
    flag_kind kind;
    const char *placeholder;
    const char *help;
} flag;

/* Each map holds the flags that were given, under their names with '_' for '-'. */
typedef struct command_line {
    json_object *operands;
    json_object *flags;
    json_object *model_flags; /* those that are named after a model or engine option */
} command_line;

typedef struct command {
    const char *name;
    const char *operands; /* as the help shows them */
    size_t min_operands;
    size_t max_operands;
    const char *summary;
    const flag *flags; /* besides the ones that all commands take; may be NULL */
    bool opens_model;
    fr_status (*run)(const command_line *line, fr_error *error);
} command;

extern const command bench_command;
extern const command compose_command;
extern const command download_command;
extern const command embed_command;
extern const command inspect_command;
extern const command new_command;
extern const command path_command;
extern const command plugins_command;
extern const command run_command;
extern const command validate_command;

/* Parses the words after the command's name, which is words[0], and runs it or prints its help. */
fr_status command_execute(const command *chosen, int count, char **words, fr_error *error);

/* Reads a whole decimal number from 0 to highest. */
bool parse_unsigned(const char *text, uint64_t highest, uint64_t *value);

#endif
