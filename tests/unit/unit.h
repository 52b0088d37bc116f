/* cmocka, with the headers that it needs first, and assertions on a status. */
#ifndef FERRULE_TESTS_UNIT_H
#define FERRULE_TESTS_UNIT_H

#include <ferrule/base.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

/* The call reports through a variable named error. */
#define assert_ok(call)                                                                            \
    do {                                                                                           \
        fr_error error = {0};                                                                      \
        if ((call) != FR_OK) {                                                                     \
            fail_msg("%s: %s", #call, error.message);                                              \
        }                                                                                          \
    } while (0)

#define assert_fails(call, expected_status, words)                                                 \
    do {                                                                                           \
        fr_error error = {0};                                                                      \
        assert_int_equal((call), (expected_status));                                               \
        assert_int_equal(error.status, (expected_status));                                         \
        if (!strstr(error.message, (words))) {                                                     \
            fail_msg("\"%s\" does not mention \"%s\"", error.message, (words));                    \
        }                                                                                          \
    } while (0)

#endif
