/* The requests that the host can still name, and the order in which they have had news. */
#ifndef FERRULE_ENGINE_MAILBOX_H
#define FERRULE_ENGINE_MAILBOX_H

#include "engine/request.h"

typedef struct engine_mailbox {
    void *by_id; /* a tsearch tree */
    request_queue news;
    uint64_t last_id;
} engine_mailbox;

void mailbox_init(engine_mailbox *mailbox);
void mailbox_free(engine_mailbox *mailbox);

/* Gives each request an id and takes a reference to it, or fails and adds none. */
fr_status mailbox_add(engine_mailbox *mailbox, engine_request *const *requests, int32_t count,
                      fr_error *error);

/* FR_NOT_FOUND if the id is unknown or forgotten. */
fr_status mailbox_find(const engine_mailbox *mailbox, uint64_t id, engine_request **request,
                       fr_error *error);

/* Notes that the request may have changed. True if the host has a new event to poll for it. */
bool mailbox_post(engine_mailbox *mailbox, engine_request *request);

/* Takes the event of this request or of FR_ANY_REQUEST, and forgets a request after its last.
 * `event` is set to NULL if there is no news. */
fr_status mailbox_take(engine_mailbox *mailbox, uint64_t id, fr_event **event, fr_error *error);

#endif
