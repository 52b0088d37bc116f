/* Fails each allocation in turn, ours and the static libraries', by the linker's --wrap. The
 * sanitizer build also shows that none of these paths leaks. */
#include "support/array.h"
#include "tokenizer_file.h"
#include "unit.h"

static long allocations_before_failure = -1;

static bool may_allocate(void) { return allocations_before_failure-- != 0; }

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-*) */
#define WRAP(name, parameters, arguments)                                                          \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters;                                                                \
    void *__wrap_##name parameters { return may_allocate() ? __real_##name arguments : NULL; }

WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(realloc, (void *block, size_t size), (block, size))
WRAP(strdup, (const char *text), (text))
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-*) */

/* Only one allocation fails, so a call that changed nothing must succeed the second time. */
#define RETRY(call)                                                                                \
    do {                                                                                           \
        fr_error first_error = {0};                                                                \
        fr_error *report = &first_error;                                                           \
        if ((call) != FR_OK) {                                                                     \
            assert_int_equal(first_error.status, FR_OUT_OF_MEMORY);                                \
            assert_int_equal((call), FR_OK);                                                       \
        }                                                                                          \
    } while (0)

static void check_stream(const fr_tokenizer *tokenizer, const int32_t *ids, size_t count,
                         const char *expected) {
    fr_detokenizer *stream;
    RETRY(fr_detokenizer_create(tokenizer, NULL, 0, 0, &stream, report));
    for (size_t i = 0; i <= count; i++) {
        const char *piece;
        uint64_t size;
        RETRY(i < count ? fr_detokenizer_push(stream, ids[i], &piece, &size, report)
                        : fr_detokenizer_finish(stream, &piece, &size, report));
        assert_int_equal(strncmp(expected, piece, size), 0);
        expected += size;
    }
    assert_string_equal(expected, "");
    fr_detokenizer_destroy(stream);
}

static void round_trip(const char *json, const char *text) {
    fr_tokenizer *tokenizer;
    fr_buffer ids;
    fr_buffer decoded;
    RETRY(open_inline_tokenizer(json, &tokenizer, report));
    RETRY(fr_tokenizer_encode(tokenizer, text, strlen(text), 0, &ids, report));
    size_t count = ids.size / sizeof(int32_t);
    RETRY(fr_tokenizer_decode(tokenizer, ids.data, count, 0, &decoded, report));
    assert_string_equal(decoded.data, text);
    check_stream(tokenizer, ids.data, count, text);
    fr_buffer_free(&ids);
    fr_buffer_free(&decoded);
    fr_buffer listed[3];
    RETRY(fr_tokenizer_list_tokens(tokenizer, &listed[0], &listed[1], &listed[2], report));
    for (int i = 0; i < 3; i++) {
        fr_buffer_free(&listed[i]);
    }
    fr_tokenizer_close(tokenizer);
}

static void fail_each_allocation(const char *json, const char *text) {
    long failing = 0;
    do {
        allocations_before_failure = failing++;
        round_trip(json, text);
    } while (allocations_before_failure < 0);
    allocations_before_failure = -1;
    assert_true(failing > 20);
}

static void test_byte_fallback_pipeline(void **state) {
    (void)state;
    fail_each_allocation(small_tokenizer,
                         "\xC3\xA9\xC3\xA9\xC3\xA9\xC3\xA9\xC3\xA9 ab \xC3\xA9!bab");
}

static void test_byte_level_pipeline(void **state) {
    (void)state;
    fail_each_allocation("{'model': {'merges': ['\\u0120 \\u00c3'], 'vocab':"
                         "  {'\\u0120': 0, '\\u00c3': 1, '\\u00a9': 2, '\\u0120\\u00c3': 3}},"
                         " 'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': false},"
                         " 'decoder': {'type': 'ByteLevel'}}",
                         " \xC3\xA9\xC3\xA9\xC3\xA9\xC3\xA9\xC3\xA9 \xC3\xA9");
}

static void test_wordpiece_pipeline(void **state) {
    (void)state;
    fail_each_allocation("{'model': {'vocab': {'a': 0, '##\\u00df': 1, '.': 2}, 'unk_token': '?',"
                         "  'continuing_subword_prefix': '##', 'max_input_chars_per_word': 99},"
                         " 'normalizer': {'type': 'BertNormalizer', 'clean_text': true,"
                         "  'handle_chinese_chars': true, 'lowercase': true},"
                         " 'pre_tokenizer': {'type': 'BertPreTokenizer'},"
                         " 'decoder': {'type': 'WordPiece', 'prefix': '##', 'cleanup': true}}",
                         "a\xC3\x9F\xC3\x9F a. a\xC3\x9F.");
}

static void test_unigram_pipeline(void **state) {
    (void)state;
    fail_each_allocation(
        "{'model': {'vocab': [['_', -1.5], ['a', -2], ['_aa', -3]]},"
        " 'normalizer': {'type': 'Precompiled', 'precompiled_charsmap': 'AAAAAA=='},"
        " 'pre_tokenizer': {'type': 'Metaspace', 'replacement': '_'},"
        " 'decoder': {'type': 'Metaspace', 'replacement': '_'}}",
        "a aaa aaaaaaaaaaaaaaaaaaaaaaaa");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_byte_fallback_pipeline),
        cmocka_unit_test(test_byte_level_pipeline),
        cmocka_unit_test(test_wordpiece_pipeline),
        cmocka_unit_test(test_unigram_pipeline),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
