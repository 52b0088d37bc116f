#include "engine/stop_matcher.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* One Knuth-Morris-Pratt automaton. */
typedef struct stop_pattern {
    char *text;
    size_t *borders; /* for each matched length, the longest shorter match that ends it */
    size_t size;
    size_t matched;
} stop_pattern;

static bool is_utf8(const char *text) {
    for (const utf8proc_uint8_t *next = (const utf8proc_uint8_t *)text; *next;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t size = utf8proc_iterate(next, -1, &character);
        if (size < 0) {
            return false;
        }
        next += size;
    }
    return true;
}

static size_t advance(const stop_pattern *pattern, size_t matched, char byte) {
    while (matched > 0 && pattern->text[matched] != byte) {
        matched = pattern->borders[matched];
    }
    return matched + (pattern->text[matched] == byte);
}

static fr_status compile(stop_pattern *pattern, const char *text, int32_t index, fr_error *error) {
    if (!text || !*text) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "stop string %d is empty", index);
    }
    /* Otherwise it could match inside a character. */
    if (!is_utf8(text)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "stop string %d is not UTF-8", index);
    }
    pattern->size = strlen(text);
    pattern->text = strdup(text);
    pattern->borders = calloc(pattern->size + 1, sizeof *pattern->borders);
    if (!pattern->text || !pattern->borders) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 1; i < pattern->size; i++) {
        pattern->borders[i + 1] = advance(pattern, pattern->borders[i], text[i]);
    }
    return FR_OK;
}

fr_status stop_matcher_init(stop_matcher *matcher, const char *const *strings, int32_t count,
                            fr_error *error) {
    *matcher = (stop_matcher){0};
    if (count == 0) {
        return FR_OK;
    }
    matcher->patterns = calloc((size_t)count, sizeof *matcher->patterns);
    if (!matcher->patterns) {
        return FR_FAIL_MEMORY(error);
    }
    matcher->count = count;
    for (int32_t i = 0; i < count; i++) {
        FR_TRY(compile(&matcher->patterns[i], strings[i], i, error));
    }
    return FR_OK;
}

void stop_matcher_free(stop_matcher *matcher) {
    for (int32_t i = 0; i < matcher->count; i++) {
        free(matcher->patterns[i].text);
        free(matcher->patterns[i].borders);
    }
    free(matcher->patterns);
}

bool stop_matcher_feed(stop_matcher *matcher, const char *piece, size_t size, size_t *excess) {
    for (size_t at = 0; at < size; at++) {
        size_t longest = 0;
        for (int32_t i = 0; i < matcher->count; i++) {
            stop_pattern *pattern = &matcher->patterns[i];
            pattern->matched = advance(pattern, pattern->matched, piece[at]);
            if (pattern->matched == pattern->size && pattern->size > longest) {
                longest = pattern->size;
            }
        }
        if (longest > 0) {
            *excess = longest + (size - at - 1);
            return true;
        }
    }
    return false;
}

size_t stop_matcher_pending(const stop_matcher *matcher) {
    size_t longest = 0;
    for (int32_t i = 0; i < matcher->count; i++) {
        if (matcher->patterns[i].matched > longest) {
            longest = matcher->patterns[i].matched;
        }
    }
    return longest;
}
