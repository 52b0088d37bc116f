/* Hugging Face names. The `ferrule` command fetches them, in a process of its own: its libcurl
 * would meet the server's in this one. */
#ifndef FERRULE_TRITON_HUB_H
#define FERRULE_TRITON_HUB_H

#include <ferrule/host.h>
#include <limits.h>
#include <stdbool.h>

fr_status hub_download(const fr_runtime *runtime, const char *name, bool weights,
                       char folder[PATH_MAX], fr_error *error);

#endif
