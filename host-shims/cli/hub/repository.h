/* One model's place on the hub and in the cache, which is laid out as huggingface_hub lays it out:
 *
 *   models--OWNER--NAME/blobs/ETAG                 the content
 *   models--OWNER--NAME/snapshots/COMMIT/FILE      a link to a blob
 *   models--OWNER--NAME/refs/REVISION              a commit
 *   models--OWNER--NAME/.no_exist/COMMIT/FILE      marks a file that the commit does not have
 *   .locks/models--OWNER--NAME/ETAG.lock           held while a blob is written */
#ifndef FERRULE_CLI_HUB_REPOSITORY_H
#define FERRULE_CLI_HUB_REPOSITORY_H

#include "hub/http.h"

#include <json-c/json.h>

enum { COMMIT_LENGTH = 40 };

typedef struct repository {
    const hub_settings *settings;
    http_client *client;            /* NULL reads the cache alone */
    const char *const *extra_files; /* to fetch if they exist; may be NULL */
    char name[200];
    char tag[NAME_MAX + 1]; /* of a GGUF file; empty for a model in a folder */
    char file[PATH_MAX];    /* that it turns out to name */
    char revision[NAME_MAX + 1];
    char folder_name[NAME_MAX + 1];
    char commit[COMMIT_LENGTH + 1];
} repository;

/* Reads [OWNER/]NAME[:TAG][@REVISION]. Returns false for text that is no hub name. */
bool repository_parse(repository *self, const char *model);

/* Finds the revision's commit: on the hub if there is a client, and otherwise in the cache. */
fr_status repository_find_commit(repository *self, fr_error *error);

/* Records the commit as the revision's. Without replace, an earlier record stays. */
void repository_save_commit(const repository *self, bool replace);

/* The commit's folder, joined with a name that may be empty. */
fr_status repository_path(const repository *self, const char *file, char path[PATH_MAX],
                          fr_error *error);

/* "the hub's copy" or "the cached copy", for a message. */
const char *repository_copy_name(const repository *self);

/* Appends the names of the commit's files, or without a client of those that the cache has. */
fr_status repository_list(const repository *self, json_object *files, fr_error *error);

/* Brings a file into the commit's folder. It is no error if there is no such file. */
fr_status repository_fetch(const repository *self, const char *file, bool *found, fr_error *error);

#endif
