/* The contract of host/text.h. tests/parity compares the ids with the tokenizers package's. */
#include "support/array.h"
#include "text/tokenizer.h"
#include "tokenizer_file.h"
#include "unit.h"

#include <stdlib.h>

#define E_ACUTE "\xC3\xA9"
#define REPLACED "\xEF\xBF\xBD"

#define IDS(...) (const int32_t[]){__VA_ARGS__}, COUNT_OF(((const int32_t[]){__VA_ARGS__}))
#define TEXT(literal) literal, sizeof(literal) - 1

static fr_tokenizer *open_json(const char *json) {
    fr_tokenizer *tokenizer = NULL;
    assert_ok(open_inline_tokenizer(json, &tokenizer, &error));
    return tokenizer;
}

static int open_small(void **state) {
    *state = open_json(small_tokenizer);
    return 0;
}

static int close_small(void **state) {
    fr_tokenizer_close(*state);
    return 0;
}

static void check_encode(const fr_tokenizer *tokenizer, const char *text, size_t size,
                         uint32_t flags, const int32_t *expected, size_t count) {
    fr_buffer ids;
    assert_ok(fr_tokenizer_encode(tokenizer, text, size, flags, &ids, &error));
    assert_int_equal(ids.size, count * sizeof *expected);
    assert_memory_equal(ids.data, expected, ids.size);
    fr_buffer_free(&ids);
}

static void check_decode(const fr_tokenizer *tokenizer, const int32_t *ids, size_t count,
                         uint32_t flags, const char *expected, size_t size) {
    fr_buffer text;
    assert_ok(fr_tokenizer_decode(tokenizer, ids, count, flags, &text, &error));
    assert_int_equal(text.size, size);
    assert_memory_equal(text.data, expected, size + 1);
    fr_buffer_free(&text);
}

static fr_detokenizer *stream_after(const fr_tokenizer *tokenizer, const int32_t *context,
                                    size_t count) {
    fr_detokenizer *stream = NULL;
    assert_ok(fr_detokenizer_create(tokenizer, context, count, 0, &stream, &error));
    return stream;
}

static void check_push(fr_detokenizer *stream, int32_t id, const char *expected) {
    const char *text;
    uint64_t size;
    assert_ok(fr_detokenizer_push(stream, id, &text, &size, &error));
    assert_int_equal(size, strlen(expected));
    assert_string_equal(text, expected);
}

static void check_finish(fr_detokenizer *stream, const char *expected) {
    const char *text;
    uint64_t size;
    assert_ok(fr_detokenizer_finish(stream, &text, &size, &error));
    assert_int_equal(size, strlen(expected));
    assert_string_equal(text, expected);
    fr_detokenizer_destroy(stream);
}

static void test_encode(void **state) {
    check_encode(*state, TEXT("ab \n ba"), 0, IDS(BOS, MARK_AB, MARK, B, A));
    check_encode(*state, TEXT("<s>ab"), FR_ENCODE_BARE, IDS(BOS, AB));
    check_encode(*state, TEXT("a\0z" E_ACUTE), 0, IDS(BOS, MARK, A, NUL, BYTE_C3, BYTE_A9, UNK));
    check_encode(*state, TEXT(E_ACUTE "!"), 0, IDS(BOS, FIRST_FREE_ID));
    check_encode(*state, NULL, 0, 0, IDS(BOS));
    check_encode(*state, "abab", 2, 0, IDS(BOS, MARK_AB));
}

static void test_decode(void **state) {
    check_decode(*state, IDS(BOS, MARK_AB, NUL, MARK_AB), 0, TEXT("ab\0 ab"));
    check_decode(*state, IDS(BOS, MARK_AB), FR_DECODE_KEEP_SPECIAL, TEXT("<s> ab"));
    check_decode(*state, IDS(A, 5000, INT32_MAX, B), 0, TEXT("ab"));
    check_decode(*state, NULL, 0, 0, TEXT(""));
}

static void test_text_that_is_not_utf8(void **state) {
    static const char *const texts[] = {"a\x80",         "a\xC3",         "a\xC0\x80",
                                        "a\xE0\x9F\xBF", "a\xED\xA0\x80", "a\xF4\x90\x80\x80",
                                        "a\xF0\x9F\x98", "a\xFF"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        fr_buffer ids;
        assert_fails(fr_tokenizer_encode(*state, texts[i], strlen(texts[i]), 0, &ids, &error),
                     FR_INVALID_ARGUMENT, "not UTF-8 at byte 1");
    }
}

static void test_bad_arguments(void **state) {
    fr_buffer out;
    fr_detokenizer *stream;
    const fr_status invalid = FR_INVALID_ARGUMENT;
    assert_fails(fr_tokenizer_open(NULL, NULL, &error), invalid, "path is null");
    assert_fails(fr_tokenizer_encode(NULL, "a", 1, 0, &out, &error), invalid, "tokenizer is null");
    assert_fails(fr_tokenizer_encode(*state, NULL, 1, 0, &out, &error), invalid, "text is null");
    assert_fails(fr_tokenizer_encode(*state, "a", 1, 2, &out, &error), invalid, "flag");
    assert_fails(fr_tokenizer_decode(*state, NULL, 1, 0, &out, &error), invalid, "ids is null");
    assert_fails(fr_tokenizer_decode(*state, IDS(A), 2, &out, &error), invalid, "flag");
    assert_fails(fr_tokenizer_decode(*state, IDS(A, -7), 0, &out, &error), invalid, "id -7");
    assert_fails(fr_detokenizer_create(*state, IDS(-7), 0, &stream, &error), invalid, "id -7");
    assert_fails(fr_detokenizer_push(NULL, A, NULL, NULL, &error), invalid, "detokenizer is null");
    fr_tokenizer_close(NULL);
    fr_detokenizer_destroy(NULL);
}

static void test_stream_holds_a_run_of_bytes_while_it_is_valid(void **state) {
    fr_detokenizer *stream = stream_after(*state, NULL, 0);
    check_push(stream, MARK_AB, "ab");
    check_push(stream, BYTE_C3, "");
    const char *text;
    uint64_t size;
    assert_fails(fr_detokenizer_push(stream, -1, &text, &size, &error), FR_INVALID_ARGUMENT, "-1");
    check_push(stream, BYTE_A9, "");
    check_push(stream, A, E_ACUTE "a");
    check_push(stream, BYTE_C3, "");
    check_push(stream, BYTE_A9, "");
    check_push(stream, BYTE_FF, REPLACED REPLACED REPLACED);
    check_push(stream, B, "b");
    check_push(stream, BYTE_C3, "");
    check_finish(stream, REPLACED);
}

static void test_context_decides_the_leading_space(void **state) {
    fr_detokenizer *stream = stream_after(*state, IDS(BOS));
    check_push(stream, MARK_AB, "ab");
    check_finish(stream, "");
    stream = stream_after(*state, IDS(BOS, BYTE_C3, BYTE_A9));
    check_push(stream, MARK_AB, " ab");
    check_finish(stream, "");
}

static void test_stream_completes_the_contexts_last_character(void **state) {
    fr_detokenizer *stream = stream_after(*state, IDS(BYTE_C3, BYTE_A9, BYTE_C3));
    check_push(stream, BYTE_A9, "");
    check_finish(stream, E_ACUTE);
}

static void test_byte_level_stream_gives_each_character_at_once(void **state) {
    (void)state;
    fr_tokenizer *tokenizer =
        open_json("{'model': {'vocab': {'\\u0120\\u00c3': 0, '\\u00a9': 1}, 'merges': []},"
                  " 'decoder': {'type': 'ByteLevel'}}");
    fr_detokenizer *stream = stream_after(tokenizer, NULL, 0);
    check_push(stream, 0, " ");
    check_push(stream, 1, E_ACUTE);
    check_push(stream, 1, REPLACED);
    check_push(stream, 0, " ");
    check_finish(stream, REPLACED);
    fr_tokenizer_close(tokenizer);
}

/* The tokenizer refuses the text, and still encodes "ab" afterwards. */
static void check_refused_text(const char *json, const char *text, fr_status status,
                               const char *words) {
    fr_tokenizer *tokenizer = open_json(json);
    fr_buffer ids;
    assert_fails(fr_tokenizer_encode(tokenizer, text, strlen(text), 0, &ids, &error), status,
                 words);
    check_encode(tokenizer, TEXT("ab"), 0, IDS(AB));
    fr_tokenizer_close(tokenizer);
}

static void test_texts_that_a_file_cannot_encode(void **state) {
    (void)state;
    check_refused_text(
        "{'model': {'vocab': {'ab': 5}, 'unk_token': '?', 'max_input_chars_per_word': 9,"
        " 'continuing_subword_prefix': '##'}}",
        "abc", FR_BAD_FILE, "unk_token");
    check_refused_text(
        "{'model': {'vocab': [['0', 0], ['1', 0], ['2', 0], ['a', 0], ['b', 0], ['ab', 1]]}}",
        "abc", FR_BAD_FILE, "no unk_id");
    check_refused_text("{'model': {'vocab': {'a': 3, 'b': 4, 'ab': 5}, 'merges': ['a b'],"
                       " 'unk_token': '?'}}",
                       "abc", FR_BAD_FILE, "unk_token");
    check_refused_text("{" SMALL_MODEL ", 'normalizer': {'type': 'Replace', 'content': '',"
                       " 'pattern': {'Regex': '(a|aa)+$'}}}",
                       "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaab",
                       FR_UNSUPPORTED, "regex (a|aa)+$ failed on this text: match limit");
}

static void test_a_files_truncation_and_padding_are_not_applied(void **state) {
    (void)state;
    fr_tokenizer *tokenizer = open_json("{" SMALL_MODEL ", 'truncation': {'max_length': 1},"
                                        " 'padding': {'strategy': {'Fixed': 8}}}");
    check_encode(tokenizer, TEXT("aab"), 0, IDS(A, AB));
    fr_tokenizer_close(tokenizer);
}

static void test_a_failure_leaves_the_packed_ids(void **state) {
    (void)state;
    fr_tokenizer *tokenizer =
        open_json("{'model': {'vocab': [['a', 0]]}, 'pre_tokenizer': {'type': 'Whitespace'},"
                  " 'post_processor': {'type': 'BertProcessing', 'cls': ['', 7], 'sep': ['', 8]}}");
    encode_settings settings = {.max_ids = 4};
    id_list ids = {0};
    bool cut;
    assert_ok(tokenizer_encode(tokenizer, SPAN("aaa"), &settings, &ids, &cut, &error));
    assert_fails(tokenizer_encode(tokenizer, SPAN("a b"), &settings, &ids, &cut, &error),
                 FR_BAD_FILE, "no unk_id");
    settings.max_ids = 1;
    assert_fails(tokenizer_encode(tokenizer, SPAN("a"), &settings, &ids, &cut, &error),
                 FR_INVALID_ARGUMENT, "no room for the 2");
    const int32_t expected[] = {7, 0, 0, 8};
    assert_int_equal(ids.count, COUNT_OF(expected));
    assert_memory_equal(ids.items, expected, sizeof expected);
    free(ids.items);
    fr_tokenizer_close(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_encode),
        cmocka_unit_test(test_decode),
        cmocka_unit_test(test_text_that_is_not_utf8),
        cmocka_unit_test(test_bad_arguments),
        cmocka_unit_test(test_stream_holds_a_run_of_bytes_while_it_is_valid),
        cmocka_unit_test(test_context_decides_the_leading_space),
        cmocka_unit_test(test_stream_completes_the_contexts_last_character),
        cmocka_unit_test(test_byte_level_stream_gives_each_character_at_once),
        cmocka_unit_test(test_texts_that_a_file_cannot_encode),
        cmocka_unit_test(test_a_files_truncation_and_padding_are_not_applied),
        cmocka_unit_test(test_a_failure_leaves_the_packed_ids),
    };
    return cmocka_run_group_tests(tests, open_small, close_small);
}
