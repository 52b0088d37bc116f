#include "embedder/feed.h"

#include "support/thread.h"
#include "text/tokenizer.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    PARCEL_BYTES = 4096, /* some hundred microseconds of work */
    BYTES_PER_CALL = 32, /* what starting on a text costs */
    PARCELS_PER_THREAD = 2,
    MAX_HELPERS = 31,
};

/* Consecutive texts that one thread tokenises. */
typedef struct parcel {
    int32_t first;
    int32_t end; /* or the text that failed */
    id_list tokens;
    atomic_bool ready;
} parcel;

struct feed {
    const fr_embed_request *request;
    feed_settings settings;
    tokenised_text *texts; /* without their tokens */
    ARRAY(parcel) parcels;
    atomic_size_t claimed;
    pthread_mutex_t lock;
    pthread_cond_t progress;
    int32_t helper_count;
    pthread_t helpers[MAX_HELPERS];

    int32_t failed_text; /* the earliest; these two are under the lock */
    fr_error failure;

    /* What the caller takes next. */
    size_t current;
    int32_t next_text;
    size_t next_token;
};

static span text_at(const fr_embed_request *request, int32_t index) {
    uint64_t start = index > 0 ? request->ends[index - 1] : 0;
    uint64_t size = request->ends[index] - start;
    return size > 0 ? (span){request->texts + start, size} : SPAN("");
}

static fr_status encode(const feed_settings *settings, span text, id_list *tokens, bool *was_cut,
                        fr_error *error) {
    bool cuts_start =
        settings->cuts_start < 0 ? settings->tokenizer->frame.cuts_left : settings->cuts_start > 0;
    encode_settings how = {.max_ids = (size_t)settings->max_tokens,
                           .cut_left = cuts_start,
                           .lowercase = settings->lowercases};
    return tokenizer_encode(settings->tokenizer, text, &how, tokens, was_cut, error);
}

static span prompt_of(const feed_settings *settings) {
    return (span){settings->prompt, strlen(settings->prompt)};
}

fr_status feed_measure_prompt(const feed_settings *settings, int32_t *length, fr_error *error) {
    id_list ids = {0};
    fr_status status = encode(settings, prompt_of(settings), &ids, &(bool){false}, error);
    bool ends_specially = ids.count > 0 && vocabulary_text(&settings->tokenizer->added.special,
                                                           ids.items[ids.count - 1], &(span){0});
    *length = (int32_t)ids.count - ends_specially;
    free(ids.items);
    return status;
}

static fr_status tokenise(feed *self, int32_t index, text_buffer *joined, id_list *tokens,
                          fr_error *error) {
    const feed_settings *settings = &self->settings;
    span text = text_at(self->request, index);
    if (*settings->prompt) {
        joined->count = 0;
        FR_TRY(buffer_append(joined, prompt_of(settings), error));
        FR_TRY(buffer_append(joined, text, error));
        text = buffer_span(joined);
    }
    size_t before = tokens->count;
    FR_TRY(encode(settings, text, tokens, &self->texts[index].was_cut, error));
    self->texts[index].count = (int32_t)(tokens->count - before);
    return FR_OK;
}

/* False if none is left. */
static bool tokenise_a_parcel(feed *self) {
    size_t claim = atomic_fetch_add(&self->claimed, 1);
    if (claim >= self->parcels.count) {
        return false;
    }
    parcel *mine = &self->parcels.items[claim];
    text_buffer joined = {0};
    id_list tokens = {0};
    fr_error cause;
    int32_t index = mine->first;
    while (index < mine->end && tokenise(self, index, &joined, &tokens, &cause) == FR_OK) {
        index++;
    }
    free(joined.items);
    pthread_mutex_lock(&self->lock);
    if (index < mine->end && index < self->failed_text) {
        self->failed_text = index;
        self->failure = cause;
    }
    mine->end = index;
    mine->tokens = tokens;
    mine->ready = true;
    pthread_cond_signal(&self->progress);
    pthread_mutex_unlock(&self->lock);
    return true;
}

static void *help(void *self) {
    while (tokenise_a_parcel(self)) {
    }
    return NULL;
}

static bool divide_into_parcels(feed *self) {
    const fr_embed_request *request = self->request;
    size_t bytes = 0;
    for (int32_t first = 0, i = 0; i < request->count; i++) {
        bytes += text_at(request, i).size + BYTES_PER_CALL;
        if (bytes >= PARCEL_BYTES || i + 1 == request->count) {
            if (!ARRAY_PUSH(&self->parcels, (parcel){first, i + 1})) {
                return false;
            }
            first = i + 1;
            bytes = 0;
        }
    }
    return true;
}

fr_status feed_start(const fr_embed_request *request, feed_settings settings, feed **started,
                     fr_error *error) {
    feed *self = malloc(sizeof *self);
    if (!self) {
        return FR_FAIL_MEMORY(error);
    }
    *self = (feed){request, settings, calloc((size_t)request->count + 1, sizeof *self->texts),
                   .failed_text = request->count};
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->progress, NULL);
    if (!self->texts || !divide_into_parcels(self)) {
        feed_stop(self);
        return FR_FAIL_MEMORY(error);
    }
    /* If the system refuses a thread, the others do its work. */
    while (self->helper_count < MAX_HELPERS && self->helper_count + 1 < settings.threads &&
           (size_t)self->helper_count < self->parcels.count / PARCELS_PER_THREAD &&
           thread_start(&self->helpers[self->helper_count], "ferrule-text", help, self)) {
        self->helper_count++;
    }
    *started = self;
    return FR_OK;
}

static void await_parcel(feed *self, const parcel *wanted) {
    while (!wanted->ready && tokenise_a_parcel(self)) {
    }
    pthread_mutex_lock(&self->lock);
    while (!wanted->ready) {
        pthread_cond_wait(&self->progress, &self->lock);
    }
    pthread_mutex_unlock(&self->lock);
}

fr_status feed_take(feed *source, tokenised_text *text, fr_error *error) {
    parcel *from = &source->parcels.items[source->current];
    if (source->current + 1 < source->parcels.count && source->next_text == from[1].first) {
        free(from->tokens.items);
        from->tokens = (id_list){0};
        from++;
        source->current++;
        source->next_token = 0;
    }
    if (!from->ready) {
        await_parcel(source, from);
    }
    if (source->next_text == from->end) {
        /* No text before this one failed, so nothing replaces the failure any more. */
        return FR_FAIL(error, source->failure.status, "text %d: %s", source->next_text,
                       source->failure.message);
    }
    *text = source->texts[source->next_text++];
    text->tokens = text->count > 0 ? from->tokens.items + source->next_token : NULL;
    source->next_token += (size_t)text->count;
    return FR_OK;
}

void feed_stop(feed *source) {
    source->claimed = source->parcels.count;
    for (int32_t i = 0; i < source->helper_count; i++) {
        pthread_join(source->helpers[i], NULL);
    }
    for (size_t i = 0; i < source->parcels.count; i++) {
        free(source->parcels.items[i].tokens.items);
    }
    pthread_cond_destroy(&source->progress);
    pthread_mutex_destroy(&source->lock);
    free(source->parcels.items);
    free(source->texts);
    free(source);
}
