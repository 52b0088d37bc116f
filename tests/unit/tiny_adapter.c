#include "tiny_adapter.h"

#include "tiny_model.h"
#include "unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { RANK = 2 };

typedef struct file_paths {
    char config[64];
    char weights[64];
} file_paths;

static file_paths paths_of(const tiny_adapter *adapter) {
    file_paths paths;
    (void)snprintf(paths.config, sizeof paths.config, "%s/adapter_config.json", adapter->folder);
    (void)snprintf(paths.weights, sizeof paths.weights, "%s/adapter_model.safetensors",
                   adapter->folder);
    return paths;
}

tiny_adapter tiny_adapter_write(const char *module, int seed) {
    char header[512];
    int size = snprintf(header, sizeof header,
                        "{\"base_model.model.%s.lora_A.weight\": "
                        "{\"dtype\": \"F32\", \"shape\": [2, 64], \"data_offsets\": [0, 512]}, "
                        "\"base_model.model.%s.lora_B.weight\": "
                        "{\"dtype\": \"F32\", \"shape\": [64, 2], \"data_offsets\": [512, 1024]}}",
                        module, module);
    tiny_adapter adapter = {"/tmp/ferrule-adapter-XXXXXX"};
    assert_non_null(mkdtemp(adapter.folder));
    file_paths paths = paths_of(&adapter);
    FILE *config = fopen(paths.config, "w");
    FILE *weights = fopen(paths.weights, "w");
    assert_true(config && weights && fputs("{\"r\": 2}", config) >= 0);
    assert_int_equal(fwrite(&(uint64_t){(uint64_t)size}, sizeof(uint64_t), 1, weights), 1);
    assert_true(fputs(header, weights) >= 0);
    for (int i = seed; i < seed + 2 * RANK * TINY_WIDTH; i++) {
        assert_int_equal(fwrite(&(float){(float)(i % 7 - 3) / 16}, sizeof(float), 1, weights), 1);
    }
    assert_int_equal(fclose(config) | fclose(weights), 0);
    return adapter;
}

void tiny_adapter_remove(const tiny_adapter *adapter) {
    file_paths paths = paths_of(adapter);
    assert_int_equal(unlink(paths.config) | unlink(paths.weights) | rmdir(adapter->folder), 0);
}
