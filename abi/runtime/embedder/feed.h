/* Tokenises a request's texts on several threads, and hands them out in order. */
#ifndef FERRULE_EMBEDDER_FEED_H
#define FERRULE_EMBEDDER_FEED_H

#include <ferrule/host/embedder.h>
#include <ferrule/host/text.h>
#include <stdbool.h>

typedef struct feed feed;

typedef struct feed_settings {
    const fr_tokenizer *tokenizer;
    int32_t max_tokens;
    int32_t cuts_start; /* as in fr_pooler */
    bool lowercases;
    const char *prompt;
    int32_t threads; /* the caller's included */
} feed_settings;

typedef struct tokenised_text {
    const int32_t *tokens; /* until the next text is taken */
    int32_t count;
    bool was_cut;
} tokenised_text;

/* The tokens of the prompt by itself, but for a special one at its end. */
fr_status feed_measure_prompt(const feed_settings *settings, int32_t *length, fr_error *error);

/* The request is borrowed until the feed stops. */
fr_status feed_start(const fr_embed_request *request, feed_settings settings, feed **started,
                     fr_error *error);

/* The request's next text. While that is not ready, the caller tokenises too. */
fr_status feed_take(feed *source, tokenised_text *text, fr_error *error);

/* Joins the threads. */
void feed_stop(feed *source);

#endif
