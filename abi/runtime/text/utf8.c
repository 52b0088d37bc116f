#include "text/utf8.h"

enum { MAX_QUOTED_BYTES = 200 };

utf8_form utf8_scan(span text, size_t *size) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    uint8_t first = bytes[0];
    *size = 1;
    if (first < 0x80) {
        return UTF8_WHOLE;
    }
    if (first < 0xC2 || first > 0xF4) {
        return UTF8_MALFORMED;
    }
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    int least = 0x80 + (first == 0xE0) * 0x20 + (first == 0xF0) * 0x10;
    int most = 0xBF - (first == 0xED) * 0x20 - (first == 0xF4) * 0x30;
    for (int following = 1 + (first >= 0xE0) + (first >= 0xF0); following > 0; following--) {
        if (*size == text.size) {
            return UTF8_UNFINISHED;
        }
        if (bytes[*size] < least || bytes[*size] > most) {
            return UTF8_MALFORMED;
        }
        ++*size;
        least = 0x80;
        most = 0xBF;
    }
    return UTF8_WHOLE;
}

size_t utf8_valid_size(span text) {
    size_t valid = 0;
    for (size_t size = 1; valid < text.size; valid += size, size = 1) {
        bool is_ascii = (uint8_t)text.data[valid] < 0x80;
        if (!is_ascii && utf8_scan(span_from(text, valid), &size) != UTF8_WHOLE) {
            break;
        }
    }
    return valid;
}

int32_t utf8_previous(span text, size_t *offset) {
    do {
        --*offset;
    } while ((text.data[*offset] & 0xC0) == 0x80);
    size_t start = *offset;
    return utf8_next(text, &start);
}

size_t utf8_count(span text) {
    size_t count = 0;
    for (size_t i = 0; i < text.size; i++) {
        count += (text.data[i] & 0xC0) != 0x80;
    }
    return count;
}

bool utf8_is_one_character(span text) {
    size_t size;
    return text.size > 0 && utf8_scan(text, &size) == UTF8_WHOLE && size == text.size;
}

bool ranges_hold(const character_range *ranges, size_t count, int32_t character) {
    for (size_t i = 0; i < count && ranges[i].first <= character; i++) {
        if (character <= ranges[i].last) {
            return true;
        }
    }
    return false;
}

int utf8_quoted_size(span text) {
    size_t size = text.size < MAX_QUOTED_BYTES ? text.size : MAX_QUOTED_BYTES;
    return (int)utf8_valid_size(span_between(text, 0, size));
}
