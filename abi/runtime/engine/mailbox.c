#include "engine/mailbox.h"

#include "engine/event.h"

#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <search.h>

_Static_assert(offsetof(engine_request, id) == 0, "a request and a bare id are both keys");

static int compare_ids(const void *a, const void *b) {
    uint64_t first = *(const uint64_t *)a;
    uint64_t second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

void mailbox_init(engine_mailbox *mailbox) {
    *mailbox = (engine_mailbox){0};
    TAILQ_INIT(&mailbox->news);
}

static void release_entry(void *request) { request_release(request); }

void mailbox_free(engine_mailbox *mailbox) { tdestroy(mailbox->by_id, release_entry); }

static void forget(engine_mailbox *mailbox, engine_request *request) {
    tdelete(request, &mailbox->by_id, compare_ids);
    request_release(request);
}

fr_status mailbox_add(engine_mailbox *mailbox, engine_request *const *requests, int32_t count,
                      fr_error *error) {
    for (int32_t i = 0; i < count; i++) {
        requests[i]->id = ++mailbox->last_id;
        if (!tsearch(requests[i], &mailbox->by_id, compare_ids)) {
            while (i-- > 0) {
                forget(mailbox, requests[i]);
            }
            return FR_FAIL_MEMORY(error);
        }
        requests[i]->references++;
    }
    return FR_OK;
}

fr_status mailbox_find(const engine_mailbox *mailbox, uint64_t id, engine_request **request,
                       fr_error *error) {
    void *const *node = tfind(&id, &mailbox->by_id, compare_ids);
    if (!node) {
        return FR_FAIL(error, FR_NOT_FOUND,
                       "request %" PRIu64 " is unknown, or its last event has been polled", id);
    }
    *request = *node;
    return FR_OK;
}

bool mailbox_post(engine_mailbox *mailbox, engine_request *request) {
    bool streams = (request->flags & FR_REQUEST_STREAM) &&
                   request_length(request) > request->reply.polled_length;
    if (request->has_news || !(streams || request_finished(request))) {
        return false;
    }
    request->has_news = true;
    TAILQ_INSERT_TAIL(&mailbox->news, request, news_link);
    return true;
}

fr_status mailbox_take(engine_mailbox *mailbox, uint64_t id, fr_event **event, fr_error *error) {
    engine_request *request = TAILQ_FIRST(&mailbox->news);
    if (id != FR_ANY_REQUEST) {
        FR_TRY(mailbox_find(mailbox, id, &request, error));
    }
    if (!request || !request->has_news) {
        *event = NULL;
        return FR_OK;
    }
    FR_TRY(event_take(request, event, error));
    request->has_news = false;
    TAILQ_REMOVE(&mailbox->news, request, news_link);
    if (request_finished(request)) {
        forget(mailbox, request);
    }
    return FR_OK;
}
