/* Classes of characters, as the tokenizers package has them. Its steps go by several versions of
 * Unicode, and a model was trained on the ids that they give. */
#ifndef FERRULE_TEXT_CHARACTERS_H
#define FERRULE_TEXT_CHARACTERS_H

#include <stdbool.h>
#include <stdint.h>

bool is_wide_space(int32_t character);

static inline bool is_space(int32_t character) {
    return character < 0x80 ? character == ' ' || (character >= '\t' && character <= '\r')
                            : is_wide_space(character);
}

/* \w as Unicode's TS #18 defines it. */
bool is_word_character(int32_t character);

/* Unicode 8's, and every ASCII symbol. */
bool is_punctuation(int32_t character);

/* Unicode 8's control, format and private-use characters. */
bool is_invisible(int32_t character);

/* Unicode 8's. */
bool is_nonspacing_mark(int32_t character);

/* Unicode 9's, of any kind. */
bool is_mark(int32_t character);

/* Unicode 17's mapping to one character. */
int32_t simple_lowercase(int32_t character);

#endif
