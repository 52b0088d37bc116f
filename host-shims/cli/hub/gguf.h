/* Choosing a GGUF file of a repository, and fetching its parts. */
#ifndef FERRULE_CLI_HUB_GGUF_H
#define FERRULE_CLI_HUB_GGUF_H

#include "hub/repository.h"

/* Sets the repository's file to the one that its tag names, or to the first part of that. */
fr_status gguf_fetch(repository *source, fr_error *error);

#endif
