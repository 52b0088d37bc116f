#include "tokenizer_file.h"

#include "unit.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

const char small_tokenizer[] =
    "{'version': '1.0', " SMALL_MODEL ","
    " 'added_tokens': [{'id': 1, 'content': '<s>', 'special': true},"
    "                  {'id': 11, 'content': 'e\\u0301!', 'normalized': true}],"
    " 'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFC'},"
    "   {'type': 'Replace', 'pattern': {'Regex': '\\\\s+'}, 'content': ' '}]},"
    " 'pre_tokenizer': {'type': 'Metaspace', 'replacement': '\\u2581', 'prepend_scheme': 'first'},"
    " 'post_processor': {'type': 'TemplateProcessing', 'special_tokens': {'<s>': {'ids': [1]}},"
    "   'single': [{'SpecialToken': {'id': '<s>'}}, {'Sequence': {'id': 'A'}}]},"
    " 'decoder': {'type': 'Sequence', 'decoders': ["
    "   {'type': 'Replace', 'pattern': {'String': '\\u2581'}, 'content': ' '},"
    "   {'type': 'ByteFallback'}, {'type': 'Fuse'},"
    "   {'type': 'Strip', 'content': ' ', 'start': 1, 'stop': 0}]}}";

fr_status open_inline_tokenizer(const char *json, fr_tokenizer **tokenizer, fr_error *error) {
    char text[4096];
    size_t size = strlen(json);
    assert_true(size <= sizeof text);
    for (size_t i = 0; i < size; i++) {
        text[i] = (char)(json[i] == '\'' ? '"' : json[i]);
    }
    int descriptor = memfd_create("tokenizer.json", MFD_CLOEXEC);
    assert_int_equal(write(descriptor, text, size), size);
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    fr_status status = fr_tokenizer_open(path, tokenizer, error);
    close(descriptor);
    return status;
}
