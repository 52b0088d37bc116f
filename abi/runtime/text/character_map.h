/* Rewriting a piece one character at a time, which several normalizers do. */
#ifndef FERRULE_TEXT_CHARACTER_MAP_H
#define FERRULE_TEXT_CHARACTER_MAP_H

#include "text/characters.h"
#include "text/pipeline.h"
#include "text/utf8.h"

enum { MAX_MAPPED_BYTES = 8 };

/* Writes what the character becomes, and returns the end of that. */
typedef char *character_mapping(const void *settings, int32_t character, char *to);

/* Always inlined, so that the mapping is too. */
__attribute__((always_inline)) static inline fr_status map_characters(character_mapping *mapping,
                                                                      const void *settings,
                                                                      piece in, piece_buffer *out,
                                                                      fr_error *error) {
    text_buffer *text = &out->text;
    for (size_t offset = 0; offset < in.text.size;) {
        if (!ARRAY_RESERVE(text, in.text.size - offset + MAX_MAPPED_BYTES)) {
            return FR_FAIL_MEMORY(error);
        }
        char *end = mapping(settings, utf8_next(in.text, &offset), text->items + text->count);
        text->count = (size_t)(end - text->items);
        if (offset <= in.lead) {
            out->lead = text->count;
        }
    }
    return FR_OK;
}

static inline int32_t ascii_lowercase(int32_t character) {
    return character >= 'A' && character <= 'Z' ? character + ('a' - 'A') : character;
}

/* Heeds no context, so a final sigma is lowered like any other. */
static inline char *write_lowercase(int32_t character, char *to) {
    enum { DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };
    if (character == DOTTED_CAPITAL_I) {
        return utf8_write(DOT_ABOVE, utf8_write('i', to));
    }
    return utf8_write(character < 0x80 ? ascii_lowercase(character) : simple_lowercase(character),
                      to);
}

#endif
