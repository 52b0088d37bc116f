#include "checkpoint/generation.h"

#include <ferrule/kit/error.h>
#include <math.h>
#include <stdlib.h>

#define FILE_NAME "generation_config.json"

static fr_status drop_repeats(token_list *list, int32_t vocabulary, fr_error *error) {
    bool *seen = calloc((size_t)vocabulary + 1, sizeof *seen);
    if (!seen) {
        return FR_FAIL_MEMORY(error);
    }
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        int32_t token = list->items[kept] = list->items[i];
        kept += !seen[token];
        seen[token] = true;
    }
    list->count = kept;
    free(seen);
    return FR_OK;
}

/* Takes one id or a list. An id outside the vocabulary can never be sampled, so it is dropped. */
static fr_status add_tokens(json_object *document, const char *file, const char *key,
                            int32_t vocabulary, token_list *list, fr_error *error) {
    json_object *value = json_find(document, key);
    bool many = json_object_is_type(value, json_type_array);
    size_t count = many ? json_object_array_length(value) : value != NULL;
    for (size_t i = 0; i < count; i++) {
        int64_t token;
        if (!json_as_integer(many ? json_object_array_get_idx(value, i) : value, &token)) {
            return FR_FAIL(error, FR_BAD_FILE, "%s: %s must hold token ids, not %.200s", file, key,
                           json_text(value));
        }
        if (token >= 0 && token < vocabulary && !ARRAY_PUSH(list, (int32_t)token)) {
            return FR_FAIL_MEMORY(error);
        }
    }
    return count > 0 ? drop_repeats(list, vocabulary, error) : FR_OK;
}

static fr_status read_number(json_object *document, const char *key, double least, double most,
                             float *number, fr_error *error) {
    json_object *value = json_find(document, key);
    double real = *number;
    if (value && !(json_as_real(value, &real) && real >= least && real <= most)) {
        return FR_FAIL(error, FR_BAD_FILE, FILE_NAME ": %s must be from %g to %g, not %.200s", key,
                       least, most, json_text(value));
    }
    *number = (float)real;
    return FR_OK;
}

static fr_status read_sampling(json_object *document, fr_sampling *sampling, fr_error *error) {
    float top_k = 0;
    FR_TRY(read_number(document, "temperature", 0, 1e9, &sampling->temperature, error));
    FR_TRY(read_number(document, "top_k", -1, 1e9, &top_k, error));
    FR_TRY(read_number(document, "top_p", 0, 1, &sampling->top_p, error));
    FR_TRY(read_number(document, "min_p", 0, 1, &sampling->min_p, error));
    FR_TRY(
        read_number(document, "repetition_penalty", 0, 1e9, &sampling->repetition_penalty, error));
    sampling->top_k = top_k > 0 ? (int32_t)top_k : 0;
    json_object *do_sample = json_find(document, "do_sample");
    if (do_sample && !json_object_is_type(do_sample, json_type_boolean)) {
        return FR_FAIL(error, FR_BAD_FILE,
                       FILE_NAME ": do_sample must be true or false, not %.200s",
                       json_text(do_sample));
    }
    /* Here a top_p of 0 keeps only the likeliest token. */
    if (!json_object_get_boolean(do_sample) || sampling->top_p == 0) {
        sampling->temperature = 0;
    }
    return FR_OK;
}

static void note_unsupported(json_object *document, name_list *unsupported) {
    static const struct {
        const char *key;
        double neutral;
    } settings[] = {
        {"num_beams", 1},
        {"typical_p", 1},
        {"no_repeat_ngram_size", 0},
        {"epsilon_cutoff", 0},
        {"eta_cutoff", 0},
        {"penalty_alpha", 0},
        {"min_length", 0},
        {"min_new_tokens", 0},
        {"mirostat", 0},
        {"xtc_probability", 0},
        {"bad_words_ids", NAN},
        {"sequence_bias", NAN},
        {"stop_strings", NAN},
        {"begin_suppress_tokens", NAN},
        {"forced_bos_token_id", NAN},
        {"forced_eos_token_id", NAN},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        json_object *value = json_find(document, settings[i].key);
        double number;
        if (value && !(json_as_real(value, &number) && number == settings[i].neutral)) {
            name_list_add(unsupported, settings[i].key);
        }
    }
}

static fr_status read_document(json_object *document, int32_t vocabulary,
                               generation_defaults *defaults, fr_error *error) {
    FR_TRY(read_sampling(document, &defaults->sampling, error));
    FR_TRY(
        add_tokens(document, FILE_NAME, "eos_token_id", vocabulary, &defaults->end_tokens, error));
    FR_TRY(add_tokens(document, FILE_NAME, "suppress_tokens", vocabulary, &defaults->suppressed,
                      error));
    for (size_t i = 0; i < defaults->suppressed.count; i++) {
        if (!ARRAY_PUSH(&defaults->suppressing_bias, -INFINITY)) {
            return FR_FAIL_MEMORY(error);
        }
    }
    defaults->sampling.bias_count = (int32_t)defaults->suppressed.count;
    defaults->sampling.bias_tokens = defaults->suppressed.items;
    defaults->sampling.bias_values = defaults->suppressing_bias.items;
    note_unsupported(document, &defaults->unsupported);
    return FR_OK;
}

fr_status generation_find(const char *folder, json_object **document, fr_error *error) {
    return json_read(folder, FILE_NAME, JSON_OPTIONAL, document, error);
}

fr_status generation_read(json_object *document, json_object *config, json_object *section,
                          int32_t vocabulary, generation_defaults *defaults, fr_error *error) {
    *defaults = (generation_defaults){
        .sampling = {FR_SIZED(fr_sampling), .temperature = 1, .top_p = 1, .repetition_penalty = 1}};
    FR_TRY(add_tokens(config, "config.json", "eos_token_id", vocabulary, &defaults->end_tokens,
                      error));
    FR_TRY(add_tokens(section, "config.json", "eos_token_id", vocabulary, &defaults->end_tokens,
                      error));
    return read_document(document, vocabulary, defaults, error);
}

void generation_release(generation_defaults *defaults) {
    free(defaults->suppressed.items);
    free(defaults->suppressing_bias.items);
    free(defaults->end_tokens.items);
}
