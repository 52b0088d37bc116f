/* White space and word characters are those of Python, in which granite-switch does this. */
#include "transcript.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { MAX_SEAM_WORDS = 60, END = -1, CAPITAL_SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2 };

typedef struct range {
    const char *start;
    const char *end;
} range;

static int32_t take_character(range *text) {
    int32_t character = END;
    if (text->start < text->end) {
        text->start +=
            utf8proc_iterate((const uint8_t *)text->start, text->end - text->start, &character);
    }
    return character;
}

static bool is_space(int32_t character) {
    const utf8proc_property_t *kind = utf8proc_get_property(character);
    return kind->category == UTF8PROC_CATEGORY_ZS || kind->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           kind->bidi_class == UTF8PROC_BIDI_CLASS_B || kind->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

static void skip_while(range *text, bool spaces) {
    range rest = *text;
    while (rest.start < rest.end && is_space(take_character(&rest)) == spaces) {
        *text = rest;
    }
}

/* False if there is none left. */
static bool take_word(range *text, range *word) {
    skip_while(text, true);
    const char *start = text->start;
    skip_while(text, false);
    *word = (range){start, text->start};
    return word->start < word->end;
}

/* The next letter, digit or underscore. */
static int32_t take_significant(range *word) {
    for (int32_t character; (character = take_character(word)) != END;) {
        char group = utf8proc_category_string(character)[0];
        if (group == 'L' || group == 'N' || character == '_') {
            return character;
        }
    }
    return END;
}

static bool has_case(int32_t character) {
    return character != END && (utf8proc_islower(character) || utf8proc_isupper(character));
}

/* The same in lower case, in which a sigma depends on its neighbours. */
static int32_t take_lowered(range *word, int32_t previous) {
    int32_t character = take_significant(word);
    range rest = *word;
    if (character == CAPITAL_SIGMA && has_case(previous) && !has_case(take_significant(&rest))) {
        return FINAL_SIGMA;
    }
    return character == END ? END : utf8proc_tolower(character);
}

static bool is_same_word(range left, range right) {
    for (int32_t previous = END;;) {
        int32_t character = take_lowered(&left, previous);
        if (character != take_lowered(&right, previous)) {
            return false;
        }
        if (character == END) {
            return true;
        }
        previous = character;
    }
}

/* If `text` starts with all the words of `ending`, moves past them. */
static bool skip_repeat(range ending, range *text) {
    range rest = *text;
    for (range said, repeated; take_word(&ending, &said);) {
        if (!take_word(&rest, &repeated) || !is_same_word(said, repeated)) {
            return false;
        }
    }
    *text = rest;
    return true;
}

static range last_words(const transcript *self) {
    size_t start = self->size;
    for (int spaces = 0; start > 0 && spaces < MAX_SEAM_WORDS;) {
        spaces += self->data[--start] == ' ';
    }
    return (range){self->data + start, self->data + self->size};
}

/* With room for a space before the text. */
static fr_status reserve(transcript *self, size_t size, fr_error *error) {
    char *grown = realloc(self->data, self->size + 1 + size);
    if (!grown) {
        return FR_FAIL_MEMORY(error);
    }
    self->data = grown;
    return FR_OK;
}

static void put(transcript *self, range text) {
    size_t size = (size_t)(text.end - text.start);
    memcpy(self->data + self->size, text.start, size);
    self->size += size;
}

fr_status transcript_merge(transcript *self, const char *text, size_t size, fr_error *error) {
    FR_TRY(reserve(self, size, error));
    range rest = {text, text + size};
    range word;
    for (range ending = last_words(self); !skip_repeat(ending, &rest);) {
        (void)take_word(&ending, &word);
    }
    while (take_word(&rest, &word)) {
        if (self->size) {
            self->data[self->size++] = ' ';
        }
        put(self, word);
    }
    return FR_OK;
}

fr_status transcript_set_trimmed(transcript *self, const char *text, size_t size, fr_error *error) {
    self->size = 0;
    FR_TRY(reserve(self, size, error));
    range rest = {text, text + size};
    skip_while(&rest, true);
    range kept = {rest.start, rest.start};
    for (range word; take_word(&rest, &word);) {
        kept.end = word.end;
    }
    put(self, kept);
    return FR_OK;
}
