/* Options as they cross the ABI: JSON to msgpack and back, and buffers that lie about their size.
 */
#include "unit.h"

#include <ferrule/host.h>

#define BYTES(literal) (&(fr_buffer){literal, sizeof(literal) - 1})

static void assert_becomes(const char *json, const char *expected) {
    fr_buffer packed = {0};
    fr_buffer text = {0};
    assert_ok(fr_msgpack_from_json(json, &packed, &error));
    assert_ok(fr_msgpack_to_json(&packed, &text, &error));
    assert_string_equal(text.data, expected);
    fr_buffer_free(&text);
    for (fr_buffer cut = {packed.data, packed.size - 1}; cut.size > 0; cut.size--) {
        assert_fails(fr_msgpack_to_json(&cut, &text, &error), FR_INVALID_ARGUMENT, "ends early");
    }
    fr_buffer_free(&packed);
}

static void every_kind_of_value_comes_back(void **state) {
    (void)state;
    const char *json =
        "{\"a\":[null,true,false,0.5,-1,-33,-129,-32769,-9223372036854775808,127,128,"
        "256,65536,18446744073709551615,[],{}],\"b\":\"a string of more than "
        "thirty-one bytes\"}";
    assert_becomes(json, json);
}

static void json_is_read_as_python_reads_it(void **state) {
    (void)state;
    assert_becomes("{\"a\":[1,NaN,Infinity,-Infinity,2]}", "{\"a\":[1,NaN,Infinity,-Infinity,2]}");
    assert_becomes("{\"NaN\\\"\":\"\\\\\",\"b\":NaN}", "{\"NaN\\\"\":\"\\\\\",\"b\":NaN}");
    assert_becomes("\xEF\xBB\xBF{\"a\": 1,\r\n\"a\": 1e2}\r\n", "{\"a\":100.0}");
    assert_becomes("{\"a\": 100000000000000000000}", "{\"a\":1e+20}");
    const char *const bad[] = {"{\"a\":1NaN}", "{\"a\":NaN1}", "{\"a\":-NaN}", "{NaN:1}",
                               "{\"a\":1,}",   "{} {}",        "{\"a\":\"\\",  ""};
    for (size_t i = 0; i < sizeof bad / sizeof bad[0]; i++) {
        fr_buffer packed;
        assert_fails(fr_msgpack_from_json(bad[i], &packed, &error), FR_INVALID_ARGUMENT,
                     "not valid JSON");
    }
}

static void a_count_beyond_the_buffer_is_not_allocated(void **state) {
    (void)state;
    fr_buffer text;
    assert_fails(fr_msgpack_to_json(BYTES("\xDD\xFF\xFF\xFF\xFF\x01"), &text, &error),
                 FR_INVALID_ARGUMENT, "ends early");
    assert_fails(fr_msgpack_to_json(BYTES("\x81\xA1x\xDF\x7F\xFF\xFF\xFF"), &text, &error),
                 FR_INVALID_ARGUMENT, "ends early");
}

static void depth_is_limited(void **state) {
    (void)state;
    char nested[34];
    fr_buffer text;
    memset(nested, '\x91', sizeof nested);
    nested[33] = 1;
    assert_fails(fr_msgpack_to_json(&(fr_buffer){nested, 34}, &text, &error), FR_INVALID_ARGUMENT,
                 "nested more than 32 deep");
    assert_ok(fr_msgpack_to_json(&(fr_buffer){nested + 1, 33}, &text, &error));
    fr_buffer_free(&text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_of_value_comes_back),
        cmocka_unit_test(json_is_read_as_python_reads_it),
        cmocka_unit_test(a_count_beyond_the_buffer_is_not_allocated),
        cmocka_unit_test(depth_is_limited),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
