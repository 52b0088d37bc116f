#include "tiny_model.h"

#include "unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

bool testing_on_cuda(void) {
    const char *device = getenv("FERRULE_TEST_DEVICE");
    return device && strcmp(device, "cuda") == 0;
}

static void write_config(const char *path, const char *members) {
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    assert_true(
        fprintf(file,
                "{\"vocab_size\": %d, \"max_position_embeddings\": %d, \"hidden_size\": %d, "
                "\"intermediate_size\": 136, \"num_hidden_layers\": 3, "
                "\"num_attention_heads\": 4, \"num_key_value_heads\": 2, %s}",
                TINY_VOCABULARY, TINY_CONTEXT, TINY_WIDTH, members) > 0);
    assert_int_equal(fclose(file), 0);
}

/* The model reads its tokenizer on first use, which has to come before the folder goes. */
static void give_tokenizer(fr_model *model, const char *folder, const char *json) {
    char path[64];
    (void)snprintf(path, sizeof path, "%s/tokenizer.json", folder);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    assert_true(fputs(json, file) >= 0);
    assert_int_equal(fclose(file), 0);
    const fr_tokenizer *tokenizer;
    assert_ok(fr_model_tokenizer(model, &tokenizer, &error));
    assert_int_equal(unlink(path), 0);
}

static fr_status open_in_folder(const char *config, const char *options, const char *tokenizer,
                                fr_model **model, fr_error *error_out) {
    char folder[] = "/tmp/ferrule-test-XXXXXX";
    char path[64];
    assert_non_null(mkdtemp(folder));
    (void)snprintf(path, sizeof path, "%s/config.json", folder);
    write_config(path, config);

    const char *isa = getenv("FERRULE_TEST_CUDA_ISA");
    char json[1024];
    (void)snprintf(
        json, sizeof json,
        "{\"dummy_weights\": true, \"exact\": true, \"device\": \"%s\", \"cuda_isa\": \"%s\"%s%s}",
        testing_on_cuda() ? "cuda" : "cpu", isa ? isa : "auto", *options ? ", " : "", options);
    fr_buffer packed;
    fr_runtime *runtime;
    assert_ok(fr_msgpack_from_json(json, &packed, &error));
    assert_ok(fr_runtime_create(FR_ABI_VERSION, NULL, &runtime, &error));
    fr_status status = fr_model_open(runtime, folder, &packed, model, error_out);
    fr_runtime_destroy(runtime);
    fr_buffer_free(&packed);
    if (status == FR_OK && tokenizer) {
        give_tokenizer(*model, folder, tokenizer);
    }
    assert_int_equal(unlink(path), 0);
    assert_int_equal(rmdir(folder), 0);
    return status;
}

fr_status tiny_model_try_open(const char *config, const char *options, fr_model **model,
                              fr_error *error_out) {
    return open_in_folder(config, options, NULL, model, error_out);
}

fr_model *tiny_model_open_with_text(const char *config, const char *options,
                                    const char *tokenizer) {
    fr_model *model = NULL;
    assert_ok(open_in_folder(config, options, tokenizer, &model, &error));
    return model;
}

fr_model *tiny_model_open(const char *config, const char *options) {
    return tiny_model_open_with_text(config, options, NULL);
}
