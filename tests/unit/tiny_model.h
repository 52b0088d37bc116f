/* Small models with random weights, for tests of the runtime. */
#ifndef FERRULE_TESTS_TINY_MODEL_H
#define FERRULE_TESTS_TINY_MODEL_H

#include <ferrule/host.h>
#include <stdbool.h>

enum { TINY_VOCABULARY = 301, TINY_CONTEXT = 1024, TINY_WIDTH = 64, TINY_WINDOW = 24 };

/* Members of config.json: one cache group, or a full one and then a window one. */
#define TINY_LLAMA "\"model_type\": \"llama\""
#define TINY_TWO_GROUPS                                                                            \
    "\"model_type\": \"qwen2\", \"use_sliding_window\": true, \"sliding_window\": 24, "            \
    "\"max_window_layers\": 1"

/* A recurrent group and then a full one. */
#define TINY_HYBRID                                                                                \
    "\"model_type\": \"nemotron_h\", \"hybrid_override_pattern\": \"M*M\", \"head_dim\": 16, "     \
    "\"mamba_num_heads\": 4, \"mamba_head_dim\": 16, \"ssm_state_size\": 16, \"n_groups\": 2"

/* True if FERRULE_TEST_DEVICE asks for cuda. */
bool testing_on_cuda(void);

/* Opens, without loading, a model of three layers on the device under test, in exact mode.
 * `config` and `options` are JSON members that add to or replace the defaults; options may be "".
 */
fr_status tiny_model_try_open(const char *config, const char *options, fr_model **model,
                              fr_error *error_out);
fr_model *tiny_model_open(const char *config, const char *options);
/* `tokenizer` is the content of a tokenizer.json. */
fr_model *tiny_model_open_with_text(const char *config, const char *options, const char *tokenizer);

#endif
