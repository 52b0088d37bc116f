#include "text/charsmap.h"

#include "text/utf8.h"

#include <stdlib.h>

/* A unit of the trie is a value, or else a byte, these two flags and the offset of its children. */
#define IS_VALUE 0x80000000U
enum { ENDS_RULE = 1 << 8, WIDE_OFFSET = 1 << 9, UNIT_BYTES = sizeof(uint32_t) };

static fr_status decode_base64(span text, text_buffer *out, fr_error *error) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    while (text.size > 0 && text.data[text.size - 1] == '=') {
        text.size--;
    }
    uint32_t bits = 0;
    int bit_count = 0;
    for (size_t i = 0; i < text.size; i++) {
        const char *digit = memchr(digits, text.data[i], sizeof digits - 1);
        if (!digit) {
            return FR_FAIL(error, FR_BAD_FILE, "not base64 at byte %zu", i);
        }
        bits = bits << 6 | (uint32_t)(digit - digits);
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            if (!ARRAY_PUSH(out, (char)(bits >> bit_count))) {
                return FR_FAIL_MEMORY(error);
            }
        }
    }
    return FR_OK;
}

/* Past the end lies a value, which matches no byte and names no replacement. */
static uint32_t unit_at(span units, size_t index) {
    uint32_t unit = UINT32_MAX;
    if (index < units.size / UNIT_BYTES) {
        memcpy(&unit, units.data + index * UNIT_BYTES, UNIT_BYTES);
    }
    return unit;
}

static size_t children_of(size_t index, uint32_t unit) {
    return index ^ (size_t)(unit >> 10) << (unit & WIDE_OFFSET ? 8 : 0);
}

static size_t replacement_start(const charsmap *map, size_t children) {
    return unit_at(map->units, children) & ~IS_VALUE;
}

static bool rules_are_sound(const charsmap *map) {
    span texts = map->replacements;
    for (size_t i = 0; i < map->units.size / UNIT_BYTES; i++) {
        uint32_t unit = unit_at(map->units, i);
        if (!(unit & IS_VALUE) && (unit & ENDS_RULE)) {
            size_t start = replacement_start(map, children_of(i, unit));
            if (start >= texts.size || (texts.data[start] & 0xC0) == 0x80) {
                return false;
            }
        }
    }
    return utf8_valid_size(texts) == texts.size;
}

fr_status charsmap_decode(span base64, charsmap *map, fr_error *error) {
    FR_TRY(decode_base64(base64, &map->bytes, error));
    span bytes = buffer_span(&map->bytes);
    size_t trie_end = UNIT_BYTES + (size_t)unit_at(bytes, 0) / UNIT_BYTES * UNIT_BYTES;
    if (trie_end > bytes.size) {
        return FR_FAIL(error, FR_BAD_FILE, "truncated");
    }
    map->units = span_between(bytes, UNIT_BYTES, trie_end);
    map->replacements = span_from(bytes, trie_end);
    return rules_are_sound(map) ? FR_OK
                                : FR_FAIL(error, FR_BAD_FILE, "a rule has no replacement in UTF-8");
}

void charsmap_release(charsmap *map) { free(map->bytes.items); }

bool charsmap_find(const charsmap *map, span text, span *replacement) {
    size_t children = children_of(0, unit_at(map->units, 0));
    for (size_t i = 0; i < text.size && text.data[i] != '\0'; i++) {
        uint8_t byte = (uint8_t)text.data[i];
        uint32_t unit = unit_at(map->units, children ^ byte);
        if ((unit & (IS_VALUE | 0xFF)) != byte) {
            return false;
        }
        children = children_of(children ^ byte, unit);
        if (unit & ENDS_RULE) {
            span rest = span_from(map->replacements, replacement_start(map, children));
            *replacement = (span){rest.data, strnlen(rest.data, rest.size)};
            return true;
        }
    }
    return false;
}
