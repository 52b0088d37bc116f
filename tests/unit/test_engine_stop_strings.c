/* The stop-string matcher, without a model. */
#include "engine/stop_matcher.h"
#include "unit.h"

#include <stdlib.h>

enum { NO_STOP = -1, STOP_COUNT = 3, MAX_STOP = 6, TEXT_SIZE = 24 };

/* Where the text is cut, found by trying every stop string at every end. */
static int search_cut(const char *text, const char *const *stops) {
    for (size_t end = 1; end <= TEXT_SIZE; end++) {
        for (size_t start = 0; start < end; start++) {
            for (int i = 0; i < STOP_COUNT; i++) {
                if (strlen(stops[i]) == end - start &&
                    !memcmp(text + start, stops[i], end - start)) {
                    return (int)start;
                }
            }
        }
    }
    return NO_STOP;
}

static size_t search_pending(const char *text, size_t end, const char *const *stops) {
    for (size_t start = 0; start < end; start++) {
        for (int i = 0; i < STOP_COUNT; i++) {
            if (strncmp(text + start, stops[i], end - start) == 0) {
                return end - start;
            }
        }
    }
    return 0;
}

static void fill_letters(char *text, size_t size, unsigned *seed) {
    for (size_t i = 0; i < size; i++) {
        text[i] = "aab"[rand_r(seed) % 3];
    }
    text[size] = '\0';
}

static int feed_in_random_pieces(const char *text, const char *const *stops, unsigned *seed) {
    stop_matcher matcher;
    assert_ok(stop_matcher_init(&matcher, stops, STOP_COUNT, &error));
    int cut = NO_STOP;
    for (size_t fed = 0; fed < TEXT_SIZE && cut == NO_STOP;) {
        size_t size = (size_t)rand_r(seed) % 5 % (TEXT_SIZE - fed + 1);
        size_t excess;
        bool stopped = stop_matcher_feed(&matcher, text + fed, size, &excess);
        fed += size;
        if (stopped) {
            cut = (int)(fed - excess);
        } else {
            assert_int_equal(stop_matcher_pending(&matcher), search_pending(text, fed, stops));
        }
    }
    stop_matcher_free(&matcher);
    return cut;
}

static void agrees_with_a_plain_search_however_the_text_is_cut(void **state) {
    (void)state;
    unsigned seed = 1;
    int stopped = 0;
    for (int round = 0; round < 5000; round++) {
        char text[TEXT_SIZE + 1];
        char strings[STOP_COUNT][MAX_STOP + 1];
        fill_letters(text, TEXT_SIZE, &seed);
        for (int i = 0; i < STOP_COUNT; i++) {
            fill_letters(strings[i], MAX_STOP - (size_t)rand_r(&seed) % 3, &seed);
        }
        const char *const stops[] = {strings[0], strings[1], strings[2]};
        int cut = search_cut(text, stops);
        assert_int_equal(feed_in_random_pieces(text, stops, &seed), cut);
        stopped += cut != NO_STOP;
    }
    assert_in_range(stopped, 100, 4900);
}

static void the_first_to_end_wins_and_then_the_longest(void **state) {
    (void)state;
    stop_matcher matcher;
    assert_ok(stop_matcher_init(&matcher, (const char *[]){"abcde", "d", "cd"}, 3, &error));
    size_t excess;
    assert_true(stop_matcher_feed(&matcher, "xabcde", 6, &excess));
    assert_int_equal(excess, strlen("cde"));
    stop_matcher_free(&matcher);
}

static void refuses_empty_and_broken_strings(void **state) {
    (void)state;
    const char *const bad[][2] = {
        {"", "1 is empty"}, {NULL, "1 is empty"}, {"\xA9", "UTF-8"}, {"a\xE2\x82", "UTF-8"}};
    for (size_t i = 0; i < sizeof bad / sizeof bad[0]; i++) {
        stop_matcher matcher;
        assert_fails(stop_matcher_init(&matcher, (const char *[]){"é€😀", bad[i][0]}, 2, &error),
                     FR_INVALID_ARGUMENT, bad[i][1]);
        stop_matcher_free(&matcher);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(agrees_with_a_plain_search_however_the_text_is_cut),
        cmocka_unit_test(the_first_to_end_wins_and_then_the_longest),
        cmocka_unit_test(refuses_empty_and_broken_strings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
