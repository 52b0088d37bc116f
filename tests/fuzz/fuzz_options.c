/* The input is msgpack, or JSON that stands for it: a map with the options of a "model" and of its
 * "engine". */
#include "harness.h"
#include "support/msgpack_json.h"

#include <stdlib.h>

enum { MOST_THREADS = 4, MOST_TOKENS = 1 << 12 };

static const char config[] =
    "{\"model_type\": \"nemotron_h\", \"hybrid_override_pattern\": \"M*\", \"vocab_size\": 16,"
    " \"hidden_size\": 32, \"intermediate_size\": 32, \"num_hidden_layers\": 2, \"head_dim\": 8,"
    " \"num_attention_heads\": 2, \"num_key_value_heads\": 1, \"max_position_embeddings\": 64,"
    " \"mamba_num_heads\": 2, \"mamba_head_dim\": 16, \"ssm_state_size\": 16, \"n_groups\": 1}";

/* Leaves out what is allowed, but would make one run take seconds. */
static void drop_above(json_object *options, const char *key, int64_t most, int64_t refused) {
    int64_t value;
    if (json_as_integer(json_find(options, key), &value) && value > most && value <= refused) {
        json_object_object_del(options, key);
    }
}

static void use_options(json_object *of_model, json_object *of_engine) {
    drop_above(of_model, "threads", MOST_THREADS, 1024);
    drop_above(of_engine, "cache_tokens", MOST_TOKENS, 1 << 30);
    drop_above(of_engine, "cache_states", MOST_TOKENS, 1 << 20);
    fr_buffer packed[2];
    REQUIRE(msgpack_encode(of_model, &packed[0], NULL) == FR_OK);
    REQUIRE(msgpack_encode(of_engine, &packed[1], NULL) == FR_OK);
    fr_error error;
    fr_model *model;
    if (SUCCEEDS(fr_model_open(shared_runtime(), ".", &packed[0], &model, &error))) {
        /* With this one, the cache is a share of the machine. */
        bool is_bounded =
            !json_find(of_model, "memory_fraction") || json_find(of_engine, "cache_tokens");
        if (is_bounded) {
            exercise_model(model, &packed[1], NULL);
        }
        fr_model_close(model);
    }
    fr_buffer_free(&packed[0]);
    fr_buffer_free(&packed[1]);
}

static void use_msgpack(const fr_buffer *packed) {
    fr_error error;
    fr_buffer json;
    json_object *tree;
    if (SUCCEEDS(fr_msgpack_to_json(packed, &json, &error))) {
        fr_buffer_free(&json);
        REQUIRE(msgpack_decode(packed, &tree, NULL) == FR_OK);
        use_options(json_find(tree, "model"), json_find(tree, "engine"));
        json_object_put(tree);
    }
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return mutate_json(data, size, max_size, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!exists("config.json")) {
        write_file("config.json", (span){config, sizeof config - 1}, 0);
    }
    use_msgpack(&(fr_buffer){(void *)data, size});
    char *text = strndup((const char *)data, size);
    fr_error error;
    fr_buffer packed;
    if (SUCCEEDS(fr_msgpack_from_json(text, &packed, &error))) {
        use_msgpack(&packed);
        fr_buffer_free(&packed);
    }
    free(text);
    return 0;
}
