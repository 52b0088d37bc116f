/* From a MODEL argument to a folder, through the Hugging Face hub and its standard cache. */
#ifndef FERRULE_CLI_HUB_H
#define FERRULE_CLI_HUB_H

#include <ferrule/base.h>
#include <limits.h>
#include <stdbool.h>

/* A path that exists is returned as it is. Anything else is a hub name, with an optional
 * "@revision": what the cache lacks of it is downloaded, and its snapshot is returned. With ":TAG"
 * before that, it is one GGUF file of the snapshot. */
fr_status hub_resolve(const char *model, bool weights, char folder[PATH_MAX], fr_error *error);

/* The same, with those of these further files that the model has. NULL ends the list. */
fr_status hub_resolve_with(const char *model, bool weights, const char *const *extra_files,
                           char folder[PATH_MAX], fr_error *error);

#endif
