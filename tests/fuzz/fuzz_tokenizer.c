/* The input is a tokenizer.json. */
#include "harness.h"

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return mutate_json(data, size, max_size, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_file("tokenizer.json", (span){(const char *)data, size}, 0);
    fr_error error;
    fr_tokenizer *tokenizer;
    if (!SUCCEEDS(fr_tokenizer_open("tokenizer.json", &tokenizer, &error))) {
        return 0;
    }
    exercise_tokenizer(tokenizer);
    fr_buffer lists[3] = {0};
    (void)SUCCEEDS(fr_tokenizer_list_tokens(tokenizer, &lists[0], &lists[1], &lists[2], &error));
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        fr_buffer_free(&lists[i]);
    }
    fr_tokenizer_close(tokenizer);
    return 0;
}
