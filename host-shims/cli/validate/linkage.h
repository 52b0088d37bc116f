/* What a shared library offers to the process that loads it, and asks of it. */
#ifndef FERRULE_CLI_VALIDATE_LINKAGE_H
#define FERRULE_CLI_VALIDATE_LINKAGE_H

#include "tree.h"

/* Lists of names. */
typedef struct linkage {
    json_object *exports;
    json_object *imports;
    json_object *libraries;
} linkage;

/* Reads the file, and runs none of it. Call linkage_release whatever happens. */
fr_status linkage_read(const char *path, linkage *found, fr_error *error);

void linkage_release(linkage *found);

#endif
