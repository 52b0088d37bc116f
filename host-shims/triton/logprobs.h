/* The output `logprobs`. */
#ifndef FERRULE_TRITON_LOGPROBS_H
#define FERRULE_TRITON_LOGPROBS_H

#include "values.h"

/* For each token of the run, which may be NULL, a map by id: that token first, then the top ones.
 * NULL for lack of memory. */
json_object *logprobs_to_json(const fr_logprobs *run, const fr_tokenizer *tokenizer);

#endif
