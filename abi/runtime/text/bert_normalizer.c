/* BertNormalizer: cleans the text, sets ideographs apart, strips accents and lowers the case. */
#include "text/character_map.h"
#include "text/normal_form.h"

#include <stdlib.h>

typedef struct bert_normalizer {
    bool clean;
    bool space_ideographs;
    bool strip_accents;
    bool lowercase;
} bert_normalizer;

static void read_settings(fields *in, void *settings) {
    bert_normalizer *self = settings;
    self->clean = fields_required_bool(in, "clean_text");
    self->space_ideographs = fields_required_bool(in, "handle_chinese_chars");
    self->lowercase = fields_required_bool(in, "lowercase");
    self->strip_accents = fields_bool(in, "strip_accents", self->lowercase);
}

/* U+2B820 to U+2B91F are ideographs too, but the tokenizers package leaves them out. */
static bool is_ideograph(int32_t character) {
    static const character_range blocks[] = {
        {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
        {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
    return ranges_hold(blocks, COUNT_OF(blocks), character);
}

/* All that comes before decomposing. It also finishes ASCII, so most texts need nothing else. */
static inline char *prepare(const void *settings, int32_t character, char *to) {
    const bert_normalizer *self = settings;
    if (character >= ' ' && character <= '~') {
        return utf8_write(self->lowercase ? ascii_lowercase(character) : character, to);
    }
    if (self->clean) {
        bool is_layout = character == '\t' || character == '\n' || character == '\r';
        if (!is_layout && (character == 0xFFFD || is_invisible(character))) {
            return to;
        }
        character = is_space(character) ? ' ' : character;
    }
    if (self->space_ideographs && is_ideograph(character)) {
        return utf8_write(' ', utf8_write(character, utf8_write(' ', to)));
    }
    return utf8_write(character, to);
}

static inline char *finish(const void *settings, int32_t character, char *to) {
    const bert_normalizer *self = settings;
    if (self->strip_accents && character >= 0x80 && is_nonspacing_mark(character)) {
        return to;
    }
    return self->lowercase ? write_lowercase(character, to) : utf8_write(character, to);
}

static bool is_ascii(span text) {
    uint8_t bits = 0;
    for (size_t i = 0; i < text.size; i++) {
        bits |= (uint8_t)text.data[i];
    }
    return bits < 0x80;
}

static fr_status finish_in_place(const bert_normalizer *self, piece_buffer *text,
                                 piece_buffer *spare, fr_error *error) {
    piece prepared = buffer_piece(text);
    FR_TRY(self->strip_accents ? decompose_piece(prepared, spare, error)
                               : piece_append(spare, prepared, error));
    text->text.count = text->lead = 0;
    return map_characters(finish, self, buffer_piece(spare), text, error);
}

static fr_status normalize(const void *settings, piece in, piece_buffer *out, match_memory *matches,
                           fr_error *error) {
    (void)matches;
    const bert_normalizer *self = settings;
    FR_TRY(map_characters(prepare, self, in, out, error));
    if (!(self->strip_accents || self->lowercase) || is_ascii(buffer_span(&out->text))) {
        return FR_OK;
    }
    piece_buffer spare = {0};
    fr_status status = finish_in_place(self, out, &spare, error);
    free(spare.text.items);
    return status;
}

const text_step_type bert_normalizer_step = {"BertNormalizer", sizeof(bert_normalizer),
                                             read_settings, .normalize = normalize};
