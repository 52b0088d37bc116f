/* The input is the JSON files of a model's folder, in the order below, with a NUL after each. An
 * empty one is absent. The weights are dummies. */
#include "harness.h"

#include <sys/stat.h>
#include <unistd.h>

static const char *const files[] = {
    "config.json",
    "generation_config.json",
    "modules.json",
    "1_Pooling/config.json",
    "2_Dense/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer_config.json",
    "draft/config.json",
    "adapter/adapter_config.json",
};

/* What the fuzzer does not change. The adapter fits a hidden size of 32. */
static void write_fixed_files(void) {
    static const char *const folders[] = {"1_Pooling", "2_Dense", "draft", "adapter"};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        REQUIRE(mkdir(folders[i], 0700) == 0);
    }
    write_file("tokenizer.json",
               SPAN("{\"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \" \": 2}, \"merges\": []}}"), 0);
#define MATRIX(which, shape, offsets)                                                              \
    "\"base_model.model.model.layers.0.self_attn.q_proj.lora_" which ".weight\":"                  \
    "{\"dtype\":\"F32\",\"shape\":" shape ",\"data_offsets\":" offsets "}"
    char weights[] = "\0\0\0\0\0\0\0\0{" MATRIX("A", "[2,32]", "[0,256]") "," MATRIX(
        "B", "[32,2]", "[256,512]") "}";
    uint64_t length = sizeof weights - 1 - sizeof length;
    memcpy(weights, &length, sizeof length);
    write_file("adapter/adapter_model.safetensors", (span){weights, sizeof weights - 1}, 1024);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return mutate_json(data, size, max_size, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!exists("adapter")) {
        write_fixed_files();
    }
    span rest = {(const char *)data, size};
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        span content = next_part(&rest);
        if (content.size) {
            write_file(files[i], content, 0);
        } else {
            unlink(files[i]);
        }
    }
    exercise_path(".",
                  exists("draft/config.json") ? ", \"dummy_weights\": true, \"draft\": \"draft\""
                                              : ", \"dummy_weights\": true",
                  exists("adapter/adapter_config.json") ? "adapter" : NULL);
    return 0;
}
