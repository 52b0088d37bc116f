/* Reading files by mapping them. */
#ifndef FERRULE_SUPPORT_FILE_H
#define FERRULE_SUPPORT_FILE_H

#include "support/path.h"

typedef struct mapped_file {
    const char *data;
    size_t size;
} mapped_file;

/* FR_NOT_FOUND if there is no such file; FR_BAD_FILE if it is empty or cannot be read. */
fr_status file_map(const char *path, mapped_file *file, fr_error *error);
void file_unmap(mapped_file *file);

/* Lets the system drop the pages that lie wholly in this range; they are read again if touched. */
void file_drop_pages(const char *data, size_t size);

/* Returns the status, and if that is a failure puts the path before its message. */
fr_status blame_file(const char *path, fr_status status, fr_error *error);

#endif
