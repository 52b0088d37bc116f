#include "text/vocabulary.h"

#include "text/utf8.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

fr_status text_list_add(text_list *list, span text, fr_error *error) {
    if (text.size > UINT32_MAX - list->bytes.count) {
        return FR_FAIL(error, FR_UNSUPPORTED, "the tokens hold more than 4 GiB of text");
    }
    FR_TRY(buffer_append(&list->bytes, text, error));
    return ARRAY_PUSH(&list->ends, (uint32_t)list->bytes.count) ? FR_OK : FR_FAIL_MEMORY(error);
}

span text_list_get(const text_list *list, size_t index) {
    size_t start = index > 0 ? list->ends.items[index - 1] : 0;
    return span_between(buffer_span(&list->bytes), start, list->ends.items[index]);
}

void text_list_release(text_list *list) {
    free(list->bytes.items);
    free(list->ends.items);
    *list = (text_list){0};
}

/* The slot that holds the text, or else the empty one where it belongs. */
static uint32_t *find_slot(const vocabulary *tokens, span text) {
    for (size_t probe = XXH3_64bits(text.data, text.size);; probe++) {
        uint32_t *slot = &tokens->by_hash[probe & (tokens->hash_slots - 1)];
        if (*slot == 0 || span_equals(text_list_get(&tokens->texts, *slot - 1), text)) {
            return slot;
        }
    }
}

static bool reserve_hash_slot(vocabulary *tokens) {
    if (tokens->ids.count < tokens->hash_slots / 2) {
        return true;
    }
    size_t slots = tokens->hash_slots ? tokens->hash_slots * 2 : 64;
    uint32_t *by_hash = calloc(slots, sizeof *by_hash);
    if (!by_hash) {
        return false;
    }
    free(tokens->by_hash);
    tokens->by_hash = by_hash;
    tokens->hash_slots = slots;
    for (uint32_t i = 0; i < tokens->ids.count; i++) {
        *find_slot(tokens, text_list_get(&tokens->texts, i)) = i + 1;
    }
    return true;
}

static bool reserve_id(vocabulary *tokens, size_t id) {
    while (tokens->by_id.count <= id) {
        if (!ARRAY_PUSH(&tokens->by_id, 0)) {
            return false;
        }
    }
    return true;
}

static fr_status add(vocabulary *tokens, span text, int64_t id, bool may_repeat, fr_error *error) {
    if (id < 0 || id >= TOKEN_ID_LIMIT) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "the token \"%.*s\" has id %" PRId64 "; ids run from 0 to %d", QUOTED(text),
                       id, TOKEN_ID_LIMIT - 1);
    }
    if (!reserve_hash_slot(tokens) || !reserve_id(tokens, (size_t)id)) {
        return FR_FAIL_MEMORY(error);
    }
    uint32_t *slot = find_slot(tokens, text);
    if (*slot != 0 && !may_repeat) {
        return FR_FAIL(error, FR_BAD_FILE, "the token \"%.*s\" is listed twice", QUOTED(text));
    }
    span other;
    if (vocabulary_text(tokens, (int32_t)id, &other)) {
        return FR_FAIL(error, FR_BAD_FILE, "the tokens \"%.*s\" and \"%.*s\" share id %" PRId64,
                       QUOTED(other), QUOTED(text), id);
    }
    FR_TRY(text_list_add(&tokens->texts, text, error));
    if (!ARRAY_PUSH(&tokens->ids, (int32_t)id)) {
        return FR_FAIL_MEMORY(error);
    }
    *slot = tokens->by_id.items[id] = (uint32_t)tokens->ids.count;
    return FR_OK;
}

fr_status vocabulary_add(vocabulary *tokens, span text, int64_t id, fr_error *error) {
    return add(tokens, text, id, false, error);
}

fr_status vocabulary_append(vocabulary *tokens, span text, fr_error *error) {
    return add(tokens, text, (int64_t)tokens->ids.count, true, error);
}

int32_t vocabulary_id(const vocabulary *tokens, span text) {
    uint32_t entry = tokens->by_hash ? *find_slot(tokens, text) : 0;
    return entry ? tokens->ids.items[entry - 1] : NO_TOKEN;
}

bool vocabulary_text(const vocabulary *tokens, int32_t id, span *text) {
    uint32_t entry = (size_t)id < tokens->by_id.count ? tokens->by_id.items[id] : 0;
    if (entry) {
        *text = text_list_get(&tokens->texts, entry - 1);
    }
    return entry != 0;
}

void vocabulary_release(vocabulary *tokens) {
    text_list_release(&tokens->texts);
    free(tokens->ids.items);
    free(tokens->by_id.items);
    free(tokens->by_hash);
    *tokens = (vocabulary){0};
}
