/* What the libFuzzer targets share. A broken promise aborts, which libFuzzer reports. */
#ifndef FERRULE_TESTS_FUZZ_HARNESS_H
#define FERRULE_TESTS_FUZZ_HARNESS_H

#include "checkpoint/checkpoint.h"
#include "text/span.h"

#include <ferrule/host.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

#define REQUIRE(condition) ((condition) ? (void)0 : broken_promise(#condition))
_Noreturn void broken_promise(const char *promise);

/* Whether a call that reports through `error` succeeded. If not, it must have said why. */
#define SUCCEEDS(call) (error.status = FR_OK, succeeded((call), &error))
bool succeeded(fr_status status, const fr_error *error);

fr_runtime *shared_runtime(void);

/* In the current folder, which is the fuzzer's own. Zeroes fill the file up to `least_size`. */
void write_file(const char *path, span content, size_t least_size);

bool exists(const char *path);

/* The text before the next NUL, which it takes off `rest` with that NUL. */
span next_part(span *rest);

/* Each of these uses what was accepted, as a host would. */
void exercise_reader(format_reader *read, span file);
void exercise_tokenizer(const fr_tokenizer *tokenizer);
/* `options` adds JSON members to those that keep a step small. The other two may be NULL. */
void exercise_path(const char *path, const char *options, const char *adapter);
void exercise_model(fr_model *model, const fr_buffer *engine_options, const char *adapter);

/* Half of the time, gives one value of a JSON text another that is likely to matter. */
size_t mutate_json(uint8_t *data, size_t size, size_t max_size, unsigned seed);

#endif
