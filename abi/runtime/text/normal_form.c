/* The NFC, NFD, NFKC and NFKD normalizers. utf8proc decomposes and composes, but the marks are put
 * in order here, because its own sort takes quadratic time over a long run of them. */
#include "text/normal_form.h"

#include "text/utf8.h"

#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_DECOMPOSITION = 18, SHORT_RUN = 16, COMBINING_CLASSES = 256 };

typedef struct normalizing {
    utf8proc_option_t form;
    ARRAY(int32_t) characters; /* decomposed, and not yet written */
    text_buffer *out;
    fr_error *error;
} normalizing;

static int combining_class(int32_t character) {
    return utf8proc_get_property(character)->combining_class;
}

static void sort_few_marks(int32_t *marks, size_t count) {
    for (size_t i = 1; i < count; i++) {
        int32_t mark = marks[i];
        size_t place = i;
        for (; place > 0 && combining_class(marks[place - 1]) > combining_class(mark); place--) {
            marks[place] = marks[place - 1];
        }
        marks[place] = mark;
    }
}

static fr_status sort_marks(int32_t *marks, size_t count, fr_error *error) {
    if (count <= SHORT_RUN) {
        sort_few_marks(marks, count);
        return FR_OK;
    }
    int32_t *sorted = malloc(count * sizeof *sorted);
    if (!sorted) {
        return FR_FAIL_MEMORY(error);
    }
    size_t places[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++) {
        places[combining_class(marks[i]) + 1]++;
    }
    for (int i = 1; i < COMBINING_CLASSES; i++) {
        places[i] += places[i - 1];
    }
    for (size_t i = 0; i < count; i++) {
        sorted[places[combining_class(marks[i])]++] = marks[i];
    }
    memcpy(marks, sorted, count * sizeof *sorted);
    free(sorted);
    return FR_OK;
}

static fr_status write_characters(normalizing *job) {
    int32_t *characters = job->characters.items;
    size_t count = job->characters.count;
    if (count == 0) {
        return FR_OK;
    }
    job->characters.count = 0;
    for (size_t start = 0, end = 0; end <= count; end++) {
        if (end == count || combining_class(characters[end]) == 0) {
            FR_TRY(sort_marks(characters + start, end - start, job->error));
            start = end + 1;
        }
    }
    count = (size_t)utf8proc_normalize_utf32(characters, (utf8proc_ssize_t)count, job->form);
    text_buffer *out = job->out;
    if (!ARRAY_RESERVE(out, 4 * count)) {
        return FR_FAIL_MEMORY(job->error);
    }
    for (size_t i = 0; i < count; i++) {
        out->count +=
            (size_t)utf8proc_encode_char(characters[i], (uint8_t *)out->items + out->count);
    }
    return FR_OK;
}

static fr_status add_character(normalizing *job, int32_t character) {
    if (!ARRAY_RESERVE(&job->characters, MAX_DECOMPOSITION)) {
        return FR_FAIL_MEMORY(job->error);
    }
    int32_t *end = job->characters.items + job->characters.count;
    utf8proc_ssize_t count =
        utf8proc_decompose_char(character, end, MAX_DECOMPOSITION, job->form, NULL);
    if (count < 0 || count > MAX_DECOMPOSITION) {
        return FR_FAIL(job->error, FR_UNSUPPORTED, "cannot decompose U+%04X", (unsigned)character);
    }
    job->characters.count += (size_t)count;
    return FR_OK;
}

/* The tokenizers package normalizes by Unicode 9, so it leaves alone these characters, which
 * versions 10 to 15 gave a combining class, a decomposition or a composition. */
static const character_range newer_characters[] = {
    {0x07FD, 0x07FD},   {0x0898, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},
    {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},   {0xA7F2, 0xA7F4},
    {0xA82C, 0xA82C},   {0xAB69, 0xAB69},   {0x10781, 0x10785}, {0x10787, 0x107B0},
    {0x107B2, 0x107BA}, {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10EFD, 0x10EFF},
    {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
    {0x1145E, 0x1145E}, {0x11839, 0x1183A}, {0x11930, 0x11930}, {0x11938, 0x11938},
    {0x1193D, 0x1193E}, {0x11943, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34},
    {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45},
    {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x16FF0, 0x16FF1}, {0x1E030, 0x1E06D},
    {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF},
    {0x1E4EC, 0x1E4EF}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9},
};

/* Characters that stay as they are, and that nothing moves past or combines across. */
static bool is_inert(int32_t character) {
    /* utf8proc 2.8 takes U+11A7 for an empty final consonant, and drops it after a syllable. */
    return character == 0x11A7 ||
           ranges_hold(newer_characters, COUNT_OF(newer_characters), character);
}

/* An ASCII character can only combine with what follows it. */
static size_t settled_ascii_end(span text, size_t start) {
    size_t end = start;
    while (end < text.size && (uint8_t)text.data[end] < 0x80) {
        end++;
    }
    return end > start && end < text.size ? end - 1 : end;
}

static fr_status write_normalized(normalizing *job, span text) {
    for (size_t start = 0, end; start < text.size; start = end) {
        end = settled_ascii_end(text, start);
        if (end == start) {
            int32_t character = utf8_next(text, &end);
            if (!is_inert(character)) {
                FR_TRY(add_character(job, character));
                continue;
            }
        }
        FR_TRY(write_characters(job));
        FR_TRY(buffer_append(job->out, span_between(text, start, end), job->error));
    }
    return write_characters(job);
}

static fr_status write_piece(normalizing *job, piece in, piece_buffer *out) {
    FR_TRY(write_normalized(job, span_between(in.text, 0, in.lead)));
    size_t lead = out->text.count;
    out->text.count = 0;
    FR_TRY(write_normalized(job, in.text));
    /* The lead's last character may have changed size by combining with what follows. */
    span text = buffer_span(&out->text);
    while (out->lead < lead && out->lead < text.size) {
        utf8_next(text, &out->lead);
    }
    return FR_OK;
}

static fr_status normalize(const void *settings, piece in, piece_buffer *out, match_memory *matches,
                           fr_error *error) {
    (void)matches;
    normalizing job = {*(const utf8proc_option_t *)settings, .out = &out->text, .error = error};
    fr_status status = write_piece(&job, in, out);
    free(job.characters.items);
    return status;
}

fr_status decompose_piece(piece in, piece_buffer *out, fr_error *error) {
    utf8proc_option_t form = UTF8PROC_STABLE | UTF8PROC_DECOMPOSE;
    return normalize(&form, in, out, NULL, error);
}

/* The step's name says it all: K for compatibility, and C for composed. */
static void read_form(fields *in, void *settings) {
    *(utf8proc_option_t *)settings =
        UTF8PROC_STABLE | (strchr(in->type, 'K') ? UTF8PROC_COMPAT : 0) |
        (strchr(in->type, 'C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE);
}

#define NORMAL_FORM(name)                                                                          \
    { name, sizeof(utf8proc_option_t), read_form, .normalize = normalize }

const text_step_type nfc_step = NORMAL_FORM("NFC");
const text_step_type nfd_step = NORMAL_FORM("NFD");
const text_step_type nfkc_step = NORMAL_FORM("NFKC");
const text_step_type nfkd_step = NORMAL_FORM("NFKD");
