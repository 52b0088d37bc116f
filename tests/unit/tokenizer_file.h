/* Small tokenizer.json files, written inline. */
#ifndef FERRULE_TESTS_TOKENIZER_FILE_H
#define FERRULE_TESTS_TOKENIZER_FILE_H

#include <ferrule/host/text.h>

/* In the JSON, ' stands for ". */
fr_status open_inline_tokenizer(const char *json, fr_tokenizer **tokenizer, fr_error *error);

enum { UNK, BOS, MARK, A, B, AB, MARK_AB, BYTE_C3, BYTE_A9, BYTE_FF, NUL, FIRST_FREE_ID };

/* The "model" field, with the ids above. */
#define SMALL_MODEL                                                                                \
    "'model': {'type': 'BPE', 'unk_token': '<unk>', 'byte_fallback': true,"                        \
    "  'merges': ['a b', ['\\u2581', 'ab']],"                                                      \
    "  'vocab': {'<unk>': 0, '<s>': 1, '\\u2581': 2, 'a': 3, 'b': 4, 'ab': 5, '\\u2581ab': 6,"     \
    "            '<0xC3>': 7, '<0xA9>': 8, '<0xFF>': 9, '\\u0000': 10}}"

/* A whole file around that model, with a step of every kind. */
extern const char small_tokenizer[];

#endif
