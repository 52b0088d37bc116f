/* The input is read as a safetensors file. It is also read as a config, a NUL and a header, to
 * which zeroes give the data, so that the tensors and their scales reach a model. */
#include "harness.h"

#include <stdlib.h>

enum { DATA_BYTES = 1 << 20 };

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return mutate_json(data, size, max_size, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    span rest = {(const char *)data, size};
    exercise_reader(safetensors_read, rest);

    write_file("config.json", next_part(&rest), 0);
    uint64_t length = rest.size;
    char *file = malloc(sizeof length + length);
    REQUIRE(file);
    memcpy(mempcpy(file, &length, sizeof length), rest.data, length);
    write_file("model.safetensors", (span){file, sizeof length + length}, size + DATA_BYTES);
    free(file);
    exercise_path(".", "", NULL);
    return 0;
}
