/* Turning a step's results into a request's tokens, text and log-probabilities, and deciding when
 * it has finished. Each function takes an unfinished request, and may finish it. */
#ifndef FERRULE_ENGINE_REPLY_H
#define FERRULE_ENGINE_REPLY_H

#include "engine/request.h"

#include <ferrule/host/step.h>

/* Takes the output row that scored the next token of the prompt. */
void reply_add_score(engine_request *request, const fr_step_result *result, int32_t row);

/* Takes the output row that sampled the next token. */
void reply_add_token(engine_request *request, const fr_step_result *result, int32_t row);

/* Ends the reply, and lets go of the text that was held back. */
void reply_finish(engine_request *request, int32_t reason);
void reply_fail(engine_request *request, const fr_error *error);

#endif
