/* A map between texts and token ids. */
#ifndef FERRULE_TEXT_VOCABULARY_H
#define FERRULE_TEXT_VOCABULARY_H

#include "text/span.h"

enum { NO_TOKEN = -1, TOKEN_ID_LIMIT = 1 << 24 };

/* For tokens that come from GGUF, and so for all that merge by score. */
enum { MAX_TOKEN_BYTES = 4096 };

typedef ARRAY(int32_t) id_list;
typedef ARRAY(double) score_list;

/* Many short texts in one allocation. All zeroes is empty. */
typedef struct text_list {
    text_buffer bytes;
    ARRAY(uint32_t) ends;
} text_list;

fr_status text_list_add(text_list *list, span text, fr_error *error);
span text_list_get(const text_list *list, size_t index);
void text_list_release(text_list *list);

/* All zeroes is empty. The two indexes hold an entry's position plus one, or zero for none. */
typedef struct vocabulary {
    text_list texts;
    id_list ids;
    ARRAY(uint32_t) by_id;
    uint32_t *by_hash;
    size_t hash_slots;
} vocabulary;

/* FR_BAD_FILE if the text or the id is taken, or the id is out of range. After a failure the
 * vocabulary can only be released. */
fr_status vocabulary_add(vocabulary *tokens, span text, int64_t id, fr_error *error);

/* For a vocabulary that is a list: the id is the position. A text may come again, and then stands
 * for its last id. */
fr_status vocabulary_append(vocabulary *tokens, span text, fr_error *error);

/* NO_TOKEN if the text is absent. */
int32_t vocabulary_id(const vocabulary *tokens, span text);

/* False if the id is absent. */
bool vocabulary_text(const vocabulary *tokens, int32_t id, span *text);

/* Where a present id lies in texts and ids. */
static inline size_t vocabulary_position(const vocabulary *tokens, int32_t id) {
    return tokens->by_id.items[id] - 1;
}

void vocabulary_release(vocabulary *tokens);

#endif
