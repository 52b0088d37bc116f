/* Finding files. Only a path that is not there is absent: any other failure is reported. */
#ifndef FERRULE_SUPPORT_PATH_H
#define FERRULE_SUPPORT_PATH_H

#include <ferrule/base.h>
#include <stdbool.h>

typedef enum path_kind { PATH_ABSENT, PATH_FILE, PATH_FOLDER } path_kind;

/* Follows links. Whatever is not a folder is a file. */
fr_status path_kind_of(const char *path, path_kind *kind, fr_error *error);

/* "folder/name", from malloc; NULL if memory ran out. */
char *path_join(const char *folder, const char *name);

/* Absolute and without links, from malloc. */
fr_status path_resolve(const char *path, char **resolved, fr_error *error);

/* Joins a name, which may come from a model's files, to its folder. FR_BAD_FILE if the name or a
 * link leads out of the folder, unless to a file of a Hugging Face cache. The caller frees the
 * path, even after a failure. `is_file` may be NULL. */
fr_status path_inside(const char *folder, const char *name, char **path, bool *is_file,
                      fr_error *error);
/* The same, for whether it is a file alone. */
fr_status folder_has_file(const char *folder, const char *name, bool *has_file, fr_error *error);

/* Turns errno into a failure to read this path. */
fr_status path_fail(const char *path, fr_error *error);

#endif
