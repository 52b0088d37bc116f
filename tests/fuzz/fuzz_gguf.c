/* The input is the start of a GGUF file, and perhaps then of its second part. It is read as it is,
 * and again with zeroes for the tensors' data. */
#include "gguf/file.h"
#include "harness.h"
#include "text/document.h"

#define FIRST_PART "model-00001-of-00002.gguf"
#define SECOND_PART "model-00002-of-00002.gguf"

enum { FILE_BYTES = 1 << 23 };

static void export_file(const char *name) {
    fr_error error;
    fr_buffer json;
    if (SUCCEEDS(fr_runtime_read_gguf(shared_runtime(), FIRST_PART, name, &json, &error))) {
        fr_buffer_free(&json);
    }
}

static void read_tokenizer(const gguf_file *file) {
    fr_error error;
    tokenizer_document document;
    fr_tokenizer *tokenizer;
    if (SUCCEEDS(gguf_tokenizer_document(shared_runtime(), file, &document, &error)) &&
        SUCCEEDS(tokenizer_build(&document, &tokenizer, &error))) {
        exercise_tokenizer(tokenizer);
        fr_tokenizer_close(tokenizer);
        export_file("tokenizer.json");
    }
    document_release(&document);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    span first = {(const char *)data, size};
    const char *magic = size ? memmem(first.data + 1, size - 1, "GGUF", 4) : NULL;
    span second = span_from(first, magic ? (size_t)(magic - first.data) : size);
    first.size -= second.size;
    write_file(FIRST_PART, first, 0);
    write_file(SECOND_PART, second, FILE_BYTES);

    fr_error error;
    gguf_file file;
    bool has_keys = SUCCEEDS(gguf_open(FIRST_PART, &file, &error));
    if (has_keys) {
        read_tokenizer(&file);
        export_file("tokenizer_config.json");
        export_file("config.json");
    }
    gguf_close(&file);
    if (has_keys) {
        write_file(FIRST_PART, first, FILE_BYTES);
        exercise_path(FIRST_PART, "", NULL);
    }
    return 0;
}
