#include "text/token_finder.h"

#include "text/characters.h"
#include "text/utf8.h"

#include <stdlib.h>

static int compare_tokens(const void *one, const void *other) {
    span left = ((const added_token *)one)->text;
    span right = ((const added_token *)other)->text;
    int order = memcmp(left.data, right.data, left.size < right.size ? left.size : right.size);
    return order ? order : (left.size > right.size) - (left.size < right.size);
}

fr_status token_finder_index(token_finder *finder, fr_error *error) {
    added_token *tokens = finder->tokens.items;
    if (finder->tokens.count > 0) {
        qsort(tokens, finder->tokens.count, sizeof *tokens, compare_tokens);
    }
    for (size_t i = 0; i < finder->tokens.count; i++) {
        if (i > 0 && span_equals(tokens[i - 1].text, tokens[i].text)) {
            return FR_FAIL(error, FR_BAD_FILE, "added_tokens: two tokens normalize to \"%.*s\"",
                           QUOTED(tokens[i].text));
        }
        finder->first_byte_starts[(uint8_t)tokens[i].text.data[0] + 1]++;
    }
    for (int byte = 0; byte < 256; byte++) {
        finder->first_byte_starts[byte + 1] += finder->first_byte_starts[byte];
    }
    return FR_OK;
}

/* The first token in the range whose byte at this depth is at least the given one. */
static size_t lower_bound(const added_token *tokens, size_t low, size_t high, size_t depth,
                          int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if ((uint8_t)tokens[middle].text.data[depth] < byte) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static const added_token *longest_prefix(const token_finder *finder, span text) {
    const added_token *tokens = finder->tokens.items;
    const added_token *longest = NULL;
    size_t low = finder->first_byte_starts[(uint8_t)text.data[0]];
    size_t high = finder->first_byte_starts[(uint8_t)text.data[0] + 1];
    for (size_t depth = 1; low < high; depth++) {
        if (tokens[low].text.size == depth) {
            longest = &tokens[low++];
        }
        if (depth == text.size) {
            break;
        }
        int byte = (uint8_t)text.data[depth];
        low = lower_bound(tokens, low, high, depth, byte);
        high = lower_bound(tokens, low, high, depth, byte + 1);
    }
    return longest;
}

static bool stands_alone(span text, size_t start, size_t end) {
    return (start == 0 || !is_word_character(utf8_previous(text, &start))) &&
           (end == text.size || !is_word_character(utf8_next(text, &end)));
}

static size_t strip_before(const token_search *search, size_t start) {
    for (size_t before = start; start > search->taken; start = before) {
        if (!is_space(utf8_previous(search->text, &before))) {
            return start;
        }
    }
    return search->taken;
}

static size_t strip_after(token_search *search, size_t end) {
    if (end > search->space_end) {
        size_t after = end;
        while (end < search->text.size && is_space(utf8_next(search->text, &after))) {
            end = after;
        }
        search->space_end = end;
    }
    return search->space_end;
}

/* As in the tokenizers package, the search goes on from the end of a token's own text: also past
 * one that single_word rejects, and also inside the spaces that rstrip took. */
token_find token_search_next(token_search *search) {
    span text = search->text;
    size_t taken = search->taken;
    while (search->finder->tokens.count > 0 && search->position < text.size) {
        size_t start = search->position;
        const added_token *token = longest_prefix(search->finder, span_from(text, start));
        size_t end = search->position = start + (token ? token->text.size : 1);
        if (!token || (token->single_word && !stands_alone(text, start, end))) {
            continue;
        }
        start = token->lstrip ? strip_before(search, start) : start;
        end = token->rstrip ? strip_after(search, end) : end;
        if (start < end) {
            search->taken = end;
            return (token_find){taken, start > taken ? start : taken, token->id};
        }
    }
    return (token_find){taken, text.size, NO_TOKEN};
}
