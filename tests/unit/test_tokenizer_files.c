/* Damaged and unsupported tokenizer.json files get an error that names the cause. */
#include "support/array.h"
#include "tokenizer_file.h"
#include "unit.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct refusal {
    const char *json;
    const char *words;
} refusal;

#define WITH(fields) "{" SMALL_MODEL ", " fields "}"
#define MODEL(fields) "{'model': {'type': 'BPE', " fields "}}"
#define EMPTY_MODEL(fields) MODEL("'vocab': {}, 'merges': [], " fields)
#define MERGES(list) MODEL("'vocab': {'a': 0, 'b': 1, 'ab': 2, '': 3}, 'merges': [" list "]")
#define TEMPLATE(items)                                                                            \
    WITH("'post_processor': {'type': 'TemplateProcessing', 'single': [" items "],"                 \
         "'special_tokens': {'bad': {'ids': [-4]}}}")
#define DECODERS(list) WITH("'decoder': {'type': 'Sequence', 'decoders': [" list "]}")
#define SCORED(list) "{'model': {'type': 'Unigram', 'unk_id': 0, 'vocab': [" list "]}}"
#define CHARSMAP(base64)                                                                           \
    WITH("'normalizer': {'type': 'Precompiled', 'precompiled_charsmap': '" base64 "'}")
#define CLS_AND_SEP "{'type': 'BertProcessing', 'cls': ['a', 3], 'sep': ['b', 4]}"

static void check_refusal(const char *json, fr_status status, const char *words) {
    fr_tokenizer *tokenizer = NULL;
    fr_error error = {0};
    if (open_inline_tokenizer(json, &tokenizer, &error) != status || error.status != status ||
        !strstr(error.message, words)) {
        fail_msg("%s\ngave %d \"%s\", not \"%s\"", json, error.status, error.message, words);
    }
    assert_null(tokenizer);
}

static void test_damaged_files(void **state) {
    (void)state;
    static const refusal cases[] = {
        {"", "is empty"},
        {"version https://git-lfs", "not valid JSON at byte"},
        {WITH("'version': '1.0'") " {}", "trailing garbage"},
        {"[]", "expected a JSON object"},
        {"null", "expected a JSON object"},
        {"{}", "model is missing"},
        {"{'model': [{'vocab': {}}]}", "model has type array; expected object"},
        {"[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[", "nested more than 32 deep"},
        {WITH(SMALL_MODEL), "\"model\" appears twice"},
        {MODEL("'merges': []"), "model BPE: vocab is missing"},
        {MODEL("'vocab': [], 'merges': []"), "vocab has type array"},
        {MODEL("'vocab': {'a': 1.5}"), "the id of \"a\" is not an integer"},
        {MODEL("'vocab': {'a': {}}"), "the id of \"a\" is not an integer"},
        {MODEL("'vocab': {'a': -1}"), "\"a\" has id -1"},
        {MODEL("'vocab': {'a': 4294967296}"), "\"a\" has id 4294967296"},
        {MODEL("'vocab': {'a': 99999999999999999999}"), "integer overflow"},
        {MODEL("'vocab': {'a': 0, 'a': 1}"), "\"a\" is listed twice"},
        {MODEL("'vocab': {'a': 0, 'b': 0}"), "\"a\" and \"b\" share id 0"},
        {MODEL("'vocab': {'a\xC0\x80': 0}"), "starts \"a\" is not UTF-8"},
        {MODEL("'unk_token': 'x\\udc00'"), "starts \"x\" is not UTF-8"},
        {EMPTY_MODEL("'fuse_unk': 1"), "fuse_unk has type int; expected boolean"},
        {MERGES("'a b', 'ab'"), "entry 1 is not a pair"},
        {MERGES("'a b a'"), "entry 0 is not a pair"},
        {MERGES("['a']"), "entry 0 is not a pair"},
        {MERGES("['a', 'b', 'a']"), "entry 0 is not a pair"},
        {MERGES("['a', ['b']]"), "entry 0 is not a pair"},
        {MERGES("7"), "entry 0 is not a pair"},
        {MERGES("'a c'"), "entry 0 needs \"c\""},
        {MERGES("'a b', 'b a'"), "entry 1 needs \"ba\""},
        {MERGES("['a', '']"), "entry 0 has an empty token"},
        {WITH("'added_tokens': [3]"), "added_tokens: expected a JSON object"},
        {WITH("'added_tokens': [{'id': 11}]"), "content is missing"},
        {WITH("'added_tokens': [{'id': 3, 'content': 'a', 'normalized': true}], 'normalizer':"
              "{'type': 'Replace', 'pattern': {'String': 'a'}, 'content': ''}"),
         "\"a\" normalizes to nothing"},
        {WITH("'added_tokens': [{'id': 3, 'content': 'a'}, {'id': 4, 'content': 'b'}],"
              "'normalizer': {'type': 'Replace', 'pattern': {'String': 'a'}, 'content': 'b'}"),
         "two tokens normalize to \"b\""},
        {WITH("'normalizer': {}"), "normalizer: type is missing"},
        {WITH("'normalizer': {'type': 'Sequence', 'normalizers': [null]}"), "expected a JSON"},
        {WITH("'pre_tokenizer': {'type': 'Split', 'pattern': {}}"), "one String or one Regex"},
        {WITH("'pre_tokenizer': {'type': 'Metaspace', 'replacement': 'ab'}"), "one character"},
        {WITH("'decoder': {'type': 'Metaspace', 'replacement': 'a', 'add_prefix_space': false}"),
         "prepend_scheme is not never"},
        {DECODERS("{'type': 'Strip', 'content': ' ', 'start': -1}"), "start is negative"},
        {TEMPLATE("{'SpecialToken': {'id': 'lost'}}"), "no ids for \"lost\""},
        {TEMPLATE("{'SpecialToken': {'id': 'bad'}}"), "-4 is not a token id"},
        {WITH("'post_processor': {'type': 'RobertaProcessing'}"), "cls is missing"},
        {WITH("'truncation': 7"), "truncation has type int"},
        {"{'model': {'type': 'WordPiece', 'vocab': {}}}", "model WordPiece: unk_token is missing"},
        {"{'model': {'type': 'Unigram', 'vocab': {'a': 0}}}", "vocab has type object"},
        {SCORED(""), "unk_id 0 is not in the vocabulary"},
        {SCORED("['a', 0], 'b'"), "entry 1 is not a token and its score"},
        {SCORED("['a']"), "entry 0 is not a token and its score"},
        {SCORED("[0, 'a']"), "entry 0 is not a token and its score"},
        {SCORED("['a', 0, 0]"), "entry 0 is not a token and its score"},
        {SCORED("['a', -1e999]"), "-1e999 is too large"},
        {WITH("'normalizer': {'type': 'BertNormalizer'}"), "clean_text is missing"},
        {WITH("'normalizer': {'type': 'Precompiled'}"), "precompiled_charsmap is missing"},
        {CHARSMAP("AA?A"), "precompiled_charsmap: not base64 at byte 2"},
        {CHARSMAP(""), "precompiled_charsmap: truncated"},
        {CHARSMAP("CAAAAAAAAAA="), "precompiled_charsmap: truncated"},
        {CHARSMAP("BAAAAGEBAAA="), "a rule has no replacement"},
        {CHARSMAP("BAAAAAAAAAD/"), "no replacement in UTF-8"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        check_refusal(cases[i].json, FR_BAD_FILE, cases[i].words);
    }
}

static void test_unsupported_files(void **state) {
    (void)state;
    static const refusal cases[] = {
        {WITH("'version': '2.0'"), "version \"2.0\""},
        {WITH("'novelty': 1"), "\"novelty\""},
        {WITH("'decoder\\u0000x': 1"), "holds NUL"},
        {"{'model': {'vocab': {'a': 0}}}", "model WordLevel"},
        {"{'model': {'vocab': [['a', -1.5]], 'alpha': 0.1}}", "model Unigram: the field \"alpha\""},
        {EMPTY_MODEL("'dropout': 0.1"), "dropout"},
        {EMPTY_MODEL("'continuing_subword_prefix': '##'"), "continuing_subword_prefix"},
        {EMPTY_MODEL("'end_of_word_suffix': '</w>'"), "end_of_word_suffix"},
        {EMPTY_MODEL("'novelty': true"), "model BPE: the field \"novelty\""},
        {WITH("'added_tokens': [{'id': 3, 'content': 'a', 'novelty': 1}]"), "\"novelty\""},
        {WITH("'normalizer': {'type': 'ByteLevel'}"), "normalizer ByteLevel"},
        {WITH("'normalizer': {'type': 'NFC', 'novelty': 1}"), "NFC: the field \"novelty\""},
        {WITH("'pre_tokenizer': {'type': 'UnicodeScripts'}"), "pre_tokenizer UnicodeScripts"},
        {WITH("'pre_tokenizer': {'type': 'Split', 'pattern': {'Regex': 'a'}, 'behavior': 'Odd'}"),
         "behavior \"Odd\""},
        {WITH("'post_processor': {'type': 'Novelty'}"), "post_processor Novelty"},
        {WITH("'post_processor': {'type': 'Sequence', 'processors': [" CLS_AND_SEP "," CLS_AND_SEP
              "]}"),
         "after one that adds tokens"},
        {TEMPLATE(""), "exactly once"},
        {TEMPLATE("{'Sequence': {'id': 'B'}}"), "\"B\""},
        {DECODERS("{'type': 'Fuse'}, {'type': 'CTC'}"), "decoder CTC"},
        {DECODERS("{'type': 'Fuse'}, {'type': 'ByteFallback'}"), "after Fuse"},
        {DECODERS("{'type': 'ByteLevel'},"
                  "{'type': 'Replace', 'pattern': {'String': 'ab'}, 'content': ''}"),
         "decoder Replace: this step is not supported after ByteLevel"},
        {DECODERS("{'type': 'Fuse'}, {'type': 'WordPiece', 'prefix': '##', 'cleanup': true}"),
         "after Fuse"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        check_refusal(cases[i].json, FR_UNSUPPORTED, cases[i].words);
    }
}

static void test_regexes_that_pcre2_would_misread(void **state) {
    (void)state;
    static const refusal cases[] = {
        {"\\\\w+", "escape \"\\w\""},
        {"a\\\\b", "escape \"\\b\""},
        {"\\\\h", "escape \"\\h\""},
        {"(a)\\\\1", "escape \"\\1\""},
        {"\\\\xe9", "escape \"\\xe9\""},
        {"a\\\\", "escape \"\\\""},
        {"\\\\p{Han}", "property \"\\p{Han}\""},
        {"\\\\pL", "property \"\\pL\""},
        {"[a-z&&[^b]]", "intersection \"&&\""},
        {"[a[^b]]", "class that starts \"[^\""},
        {"[[:alpha:]]", "class that starts \"[:\""},
        {"[[a]-z]", "range \"]-\""},
        {"\\\\p{N}{1,3}+", "repeat \"{1,3}+\""},
        {"a{2}?", "repeat \"{2}?\""},
        {"a{,2}", "repeat \"{,2}\""},
        {"a(?i)b|c", "group \"(?i)\""},
        {"(?m:.)", "group \"(?m\""},
        {"(*ANY)", "group \"(*\""},
        {"(?i:ss)", "ignoring case"},
        {"(?i:\\u00df)", "ignoring case"},
        {"(?i:\\\\p{Lu})", "ignoring case"},
        {"(a", "missing closing parenthesis, in the regex (a"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char json[1024];
        (void)snprintf(json, sizeof json,
                       WITH("'normalizer': {'type': 'Replace', 'pattern': {'Regex': '%s'},"
                            "'content': ''}"),
                       cases[i].json);
        check_refusal(json, FR_UNSUPPORTED, cases[i].words);
    }
}

static void test_too_many_steps(void **state) {
    (void)state;
#define FOUR_TIMES(text) text text text text
    check_refusal(
        DECODERS(FOUR_TIMES(FOUR_TIMES(FOUR_TIMES("{'type':'Fuse'},"))) "{'type':'Fuse'}"),
        FR_UNSUPPORTED, "at most 64 steps");
}

static void test_every_truncation_of_a_file(void **state) {
    (void)state;
    char *json = strdup(small_tokenizer);
    for (size_t size = strlen(json) - 1; size > 0; size--) {
        json[size] = '\0';
        check_refusal(json, FR_BAD_FILE, "ends early");
    }
    free(json);
}

static void test_harmless_oddities(void **state) {
    (void)state;
    static const char *const files[] = {
        "\xEF\xBB\xBF{" SMALL_MODEL "}",
        EMPTY_MODEL("'dropout': 0.0, 'end_of_word_suffix': '', 'novelty': null"),
        MERGES("'#version: 0.2', 'a b', 'a b'"),
        WITH("'padding': {'strategy': 'BatchLongest', 'pad_to_multiple_of': null}"),
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        fr_tokenizer *tokenizer;
        assert_ok(open_inline_tokenizer(files[i], &tokenizer, &error));
        fr_tokenizer_close(tokenizer);
    }
}

static void test_missing_file(void **state) {
    (void)state;
    fr_tokenizer *tokenizer;
    assert_fails(fr_tokenizer_open("absent/tokenizer.json", &tokenizer, &error), FR_NOT_FOUND,
                 "absent/tokenizer.json");
    assert_int_equal(open_inline_tokenizer("{", &tokenizer, NULL), FR_BAD_FILE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_damaged_files),
        cmocka_unit_test(test_unsupported_files),
        cmocka_unit_test(test_regexes_that_pcre2_would_misread),
        cmocka_unit_test(test_too_many_steps),
        cmocka_unit_test(test_every_truncation_of_a_file),
        cmocka_unit_test(test_harmless_oddities),
        cmocka_unit_test(test_missing_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
