/* The file operations that the cache needs, with errors that name the path. */
#ifndef FERRULE_CLI_HUB_FILES_H
#define FERRULE_CLI_HUB_FILES_H

#include <ferrule/base.h>
#include <limits.h>
#include <stdbool.h>

__attribute__((format(printf, 3, 4))) fr_status format_path(char path[PATH_MAX], fr_error *error,
                                                            const char *format, ...);

/* Fails with "cannot ACTION PATH" and the reason in errno. */
fr_status fail_with_errno(const char *action, const char *path, fr_error *error);

/* Follows links. */
bool path_exists(const char *path);

/* Whether the name stays inside the folder that it is joined to. */
bool is_inner_path(const char *name);

/* Without the line's end. Leaves it empty if the file cannot be read. */
void read_first_line(const char *path, char *line, int capacity);

/* These make the folders above the path, and replace it in one step. */
fr_status replace_with_text(const char *path, const char *text, fr_error *error);
fr_status replace_with_link(const char *path, const char *target, fr_error *error);

/* Opens for writing, after making the file and its folders if need be. */
fr_status open_or_create(const char *path, int *descriptor, fr_error *error);

#endif
