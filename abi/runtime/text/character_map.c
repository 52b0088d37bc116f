/* The Lowercase, StripAccents and Nmt normalizers. */
#include "text/character_map.h"

static char *lower(const void *settings, int32_t character, char *to) {
    (void)settings;
    return write_lowercase(character, to);
}

static char *drop_mark(const void *settings, int32_t character, char *to) {
    (void)settings;
    return is_mark(character) ? to : utf8_write(character, to);
}

static char *clean_for_translation(const void *settings, int32_t character, char *to) {
    static const character_range dropped[] = {{0x01, 0x08}, {0x0B, 0x0B}, {0x0E, 0x1F},
                                              {0x7F, 0x7F}, {0x8F, 0x8F}, {0x9F, 0x9F}};
    static const character_range spaces[] = {{0x0009, 0x000D}, {0x1680, 0x1680}, {0x200B, 0x200F},
                                             {0x2028, 0x2029}, {0x2581, 0x2581}, {0xFEFF, 0xFEFF},
                                             {0xFFFD, 0xFFFD}};
    (void)settings;
    if (ranges_hold(dropped, COUNT_OF(dropped), character)) {
        return to;
    }
    return utf8_write(ranges_hold(spaces, COUNT_OF(spaces), character) ? ' ' : character, to);
}

static fr_status lowercase(const void *settings, piece in, piece_buffer *out, match_memory *matches,
                           fr_error *error) {
    (void)matches;
    return map_characters(lower, settings, in, out, error);
}

static fr_status strip_accents(const void *settings, piece in, piece_buffer *out,
                               match_memory *matches, fr_error *error) {
    (void)matches;
    return map_characters(drop_mark, settings, in, out, error);
}

static fr_status nmt(const void *settings, piece in, piece_buffer *out, match_memory *matches,
                     fr_error *error) {
    (void)matches;
    return map_characters(clean_for_translation, settings, in, out, error);
}

const text_step_type lowercase_step = {"Lowercase", .normalize = lowercase};
const text_step_type strip_accents_step = {"StripAccents", .normalize = strip_accents};
const text_step_type nmt_step = {"Nmt", .normalize = nmt};
