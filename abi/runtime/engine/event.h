/* Packing a request's news for the host. */
#ifndef FERRULE_ENGINE_EVENT_H
#define FERRULE_ENGINE_EVENT_H

#include "engine/request.h"

/* Moves what is ready out of the request's reply, into one allocation. If that fails, the reply is
 * unchanged. */
fr_status event_take(engine_request *request, fr_event **event, fr_error *error);

#endif
