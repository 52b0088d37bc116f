/* Reading and writing UTF-8. Only utf8_scan and utf8_valid_size accept text that may be malformed.
 */
#ifndef FERRULE_TEXT_UTF8_H
#define FERRULE_TEXT_UTF8_H

#include "text/span.h"

#define REPLACEMENT_CHARACTER SPAN("\xEF\xBF\xBD")

typedef enum utf8_form {
    UTF8_WHOLE,
    UTF8_UNFINISHED, /* the text ends inside what could still be a character */
    UTF8_MALFORMED,
} utf8_form;

/* Classifies the start of a text that is not empty. The size of a malformed sequence is that of its
 * "maximal subpart", for which the Unicode standard substitutes one U+FFFD. */
utf8_form utf8_scan(span text, size_t *size);

/* The size of the longest prefix that is whole characters. */
size_t utf8_valid_size(span text);

/* Returns the character at *offset, and moves past it. */
static inline int32_t utf8_next(span text, size_t *offset) {
    int32_t first = (uint8_t)text.data[(*offset)++];
    if (first < 0x80) {
        return first;
    }
    int following = 1 + (first >= 0xE0) + (first >= 0xF0);
    int32_t character = first & (0x3F >> following);
    while (following-- > 0) {
        character = character << 6 | (text.data[(*offset)++] & 0x3F);
    }
    return character;
}

/* Writes the character, and returns the end of it. */
static inline char *utf8_write(int32_t character, char *to) {
    if (character < 0x80) {
        *to = (char)character;
        return to + 1;
    }
    int following = 1 + (character >= 0x800) + (character >= 0x10000);
    *to++ = (char)(0xFF80 >> following | character >> 6 * following);
    while (following-- > 0) {
        *to++ = (char)(0x80 | (character >> 6 * following & 0x3F));
    }
    return to;
}

/* Returns the character that ends at *offset, and moves to its start. */
int32_t utf8_previous(span text, size_t *offset);

size_t utf8_count(span text);
bool utf8_is_one_character(span text);

typedef struct character_range {
    int32_t first;
    int32_t last;
} character_range;

/* The ranges are in ascending order. */
bool ranges_hold(const character_range *ranges, size_t count, int32_t character);

/* The two arguments of a "%.*s" that shows the start of the text in a message. */
#define QUOTED(text) utf8_quoted_size(text), (text).data
int utf8_quoted_size(span text);

#endif
