#include "logprobs.h"

static json_object *decode(const fr_tokenizer *tokenizer, int32_t token) {
    fr_buffer text;
    if (fr_tokenizer_decode(tokenizer, &token, 1, FR_DECODE_KEEP_SPECIAL, &text, NULL) != FR_OK) {
        return NULL;
    }
    json_object *value = json_object_new_string_len(text.data, (int)text.size);
    fr_buffer_free(&text);
    return value;
}

static bool add_token(json_object *map, const fr_tokenizer *tokenizer, int32_t token, float logprob,
                      int32_t rank) {
    char key[16];
    (void)snprintf(key, sizeof key, "%d", token);
    json_object *entry = json_object_new_object();
    return map_set(map, key, entry) && map_set(entry, "logprob", value_new_float(logprob)) &&
           map_set(entry, "rank", json_object_new_int(rank)) &&
           map_set(entry, "decoded_token", decode(tokenizer, token));
}

static bool add_position(json_object *list, const fr_logprobs *run, int32_t index,
                         const fr_tokenizer *tokenizer) {
    json_object *map = json_object_new_object();
    bool added = list_append(list, map) && add_token(map, tokenizer, run->tokens[index],
                                                     run->logprobs[index], run->ranks[index]);
    for (int32_t k = 0; added && k < run->top_count; k++) {
        size_t at = (size_t)index * (size_t)run->top_count + (size_t)k;
        added = run->top_tokens[at] == run->tokens[index] ||
                add_token(map, tokenizer, run->top_tokens[at], run->top_logprobs[at], k + 1);
    }
    return added;
}

json_object *logprobs_to_json(const fr_logprobs *run, const fr_tokenizer *tokenizer) {
    json_object *list = json_object_new_array();
    for (int32_t i = 0; run && i < run->count; i++) {
        if (!add_position(list, run, i, tokenizer)) {
            json_object_put(list);
            return NULL;
        }
    }
    return list;
}
