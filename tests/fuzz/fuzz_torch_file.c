/* The input is a pytorch_model.bin: a pickle and its storages, in a zip archive or end to end. */
#include "harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    exercise_reader(torch_file_read, (span){(const char *)data, size});
    return 0;
}
