/* The Unigram model: of all the ways to cut a word into tokens, the one whose scores sum highest.
 */
#include "text/token_trie.h"
#include "text/utf8.h"
#include "text/word_model.h"

#include <math.h>
#include <stdlib.h>

enum { UNKNOWN_PENALTY = 10 };

typedef struct unigram {
    const vocabulary *tokens;
    token_trie trie;
    score_list scores; /* by id */
    int32_t unknown;   /* may be NO_TOKEN */
    double unknown_score;
    int32_t byte_ids[256]; /* all NO_TOKEN without byte_fallback */
} unigram;

static fr_status read_model(fields *in, const model_tables *tables, void *model) {
    unigram *self = model;
    self->tokens = tables->tokens;
    fields_required(in, "vocab", json_type_array);
    self->unknown = NO_TOKEN;
    if (fields_any(in, "unk_id")) {
        size_t id = fields_count(in, "unk_id");
        if (id >= tables->scores->count) {
            return fields_fail(in, FR_BAD_FILE, "unk_id %zu is not in the vocabulary", id);
        }
        self->unknown = (int32_t)id;
    }
    find_byte_tokens(self->tokens, fields_bool(in, "byte_fallback", false), self->byte_ids);
    FR_TRY(fields_finish(in));
    if (!ARRAY_APPEND(&self->scores, tables->scores->items, tables->scores->count)) {
        return FR_FAIL_MEMORY(in->error);
    }
    self->unknown_score = INFINITY;
    for (size_t i = 0; i < self->scores.count; i++) {
        self->unknown_score = fmin(self->unknown_score, self->scores.items[i] - UNKNOWN_PENALTY);
    }
    return token_trie_build(&self->trie, self->tokens, in->error);
}

static void release_model(void *model) {
    unigram *self = model;
    token_trie_release(&self->trie);
    free(self->scores.items);
}

/* The best way to reach one byte of the word, and that way's last token. */
typedef struct arrival {
    double score;
    int32_t token;
    uint32_t size; /* of the token's text; 0 until there is a way */
} arrival;

typedef ARRAY(arrival) lattice;

/* Among equal scores the first offer stays, which is the one with the longest last token. */
static inline bool offer(arrival *best, size_t start, size_t end, int32_t token, double score) {
    double total = best[start].score + score;
    bool better = best[end].size == 0 || total > best[end].score;
    if (better) {
        best[end] = (arrival){total, token, (uint32_t)(end - start)};
    }
    return better;
}

static fr_status find_best_ways(const unigram *self, span word, arrival *best, fr_error *error) {
    for (size_t start = 0, next = 0; start < word.size; start = next) {
        utf8_next(word, &next);
        bool character_is_token = false;
        uint32_t node = TRIE_ROOT;
        int32_t token;
        for (size_t end = start;
             end < word.size &&
             token_trie_step(&self->trie, &node, utf8_next(word, &end), &token);) {
            if (token != NO_TOKEN) {
                offer(best, start, end, token, self->scores.items[token]);
                character_is_token |= end == next;
            }
        }
        if (!character_is_token && offer(best, start, next, self->unknown, self->unknown_score) &&
            self->unknown == NO_TOKEN) {
            return FR_FAIL(error, FR_BAD_FILE,
                           "the text needs an unknown token, and the tokenizer has no unk_id");
        }
    }
    return FR_OK;
}

/* Adds the ids of a run of unknown characters, last first. */
static fr_status add_unknown_run(const unigram *self, span run, word_output *out) {
    int32_t whole = vocabulary_id(self->tokens, run);
    if (whole != NO_TOKEN || !has_byte_tokens(self->byte_ids, run)) {
        return word_output_add(out, whole != NO_TOKEN ? whole : self->unknown);
    }
    for (size_t i = run.size; i-- > 0;) {
        FR_TRY(word_output_add(out, self->byte_ids[(uint8_t)run.data[i]]));
    }
    return FR_OK;
}

static fr_status add_ids_backwards(const unigram *self, span word, const arrival *best,
                                   word_output *out) {
    for (size_t end = word.size, start; end > 0; end = start) {
        start = end - best[end].size;
        if (best[end].token != self->unknown) {
            FR_TRY(word_output_add(out, best[end].token));
            continue;
        }
        while (start > 0 && best[start].token == self->unknown) {
            start -= best[start].size;
        }
        FR_TRY(add_unknown_run(self, span_between(word, start, end), out));
    }
    return FR_OK;
}

static fr_status encode_word(const void *model, span word, word_output *out) {
    lattice *best = out->scratch;
    if (!ARRAY_RESERVE(best, word.size + 1)) {
        return FR_FAIL_MEMORY(out->error);
    }
    memset(best->items, 0, (word.size + 1) * sizeof *best->items);
    FR_TRY(find_best_ways(model, word, best->items, out->error));
    size_t first = out->ids.count;
    FR_TRY(add_ids_backwards(model, word, best->items, out));
    int32_t *ids = out->ids.items;
    for (size_t last = out->ids.count - 1; first < last; first++, last--) {
        int32_t id = ids[first];
        ids[first] = ids[last];
        ids[last] = id;
    }
    return FR_OK;
}

static void release_scratch(void *scratch) { free(((lattice *)scratch)->items); }

const word_model_type unigram_model = {
    .name = "Unigram",
    .model_size = sizeof(unigram),
    .scratch_size = sizeof(lattice),
    .read = read_model,
    .release = release_model,
    .encode = encode_word,
    .release_scratch = release_scratch,
};
