#include "text/regex_dialect.h"

#include "text/utf8.h"

#include <stdlib.h>

/* Unicode's White_Space and its complement. PCRE2's own \s also takes U+180E. Each ends in a range,
 * so that a hyphen after it in a class starts none. */
#define SPACES                                                                                     \
    "\\t-\\r \\x85\\xa0\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}"           \
    "\\x{3000}-\\x{3000}"
#define NOT_SPACES                                                                                 \
    "\\x00-\\x08\\x0e-\\x1f!-\\x84\\x86-\\x9f\\xa1-\\x{167f}\\x{1681}-\\x{1fff}"                   \
    "\\x{200b}-\\x{2027}\\x{202a}-\\x{202e}\\x{2030}-\\x{205e}\\x{2060}-\\x{2fff}"                 \
    "\\x{3001}-\\x{10ffff}"

#define DIGITS "0123456789"
#define HEX_DIGITS DIGITS "abcdefABCDEF"

typedef struct translator {
    span source;
    size_t start;  /* of the construct being read */
    size_t offset; /* of the next character */
    int group_depth;
    int caseless_depth; /* of the outermost open (?i: group, or 0 */
    int class_depth;
    int32_t previous_literal;
    text_buffer *out;
    fr_error *error;
} translator;

static span construct(const translator *in) {
    return span_between(in->source, in->start, in->offset);
}

static fr_status refuse(translator *in, const char *what) {
    return FR_FAIL(in->error, FR_UNSUPPORTED, "%s \"%.*s\" is not supported", what,
                   QUOTED(construct(in)));
}

static fr_status emit(translator *in, span text) { return buffer_append(in->out, text, in->error); }
static fr_status copy_construct(translator *in) { return emit(in, construct(in)); }

static bool is_one_of(int32_t character, const char *set) {
    return character > 0 && character < 0x80 && strchr(set, character);
}

static bool next_is(const translator *in, const char *set) {
    return in->offset < in->source.size && is_one_of(in->source.data[in->offset], set);
}

/* Moves past at most `most` characters of the set, and returns how many. */
static size_t take_run(translator *in, const char *set, size_t most) {
    size_t count = 0;
    for (; count < most && next_is(in, set); count++) {
        in->offset++;
    }
    return count;
}

static bool take(translator *in, const char *set) { return take_run(in, set, 1) == 1; }

/* -1 at the end. */
static int32_t take_character(translator *in) {
    return in->offset < in->source.size ? utf8_next(in->source, &in->offset) : -1;
}

/* Ignoring case, Oniguruma also matches "ss" to U+00DF and "fi" to a ligature; PCRE2 does not. */
static bool may_fold_to_several(const translator *in, int32_t character) {
    if (character >= 0x80) {
        return true;
    }
    return in->class_depth == 0 &&
           ((is_one_of(in->previous_literal, "sS") && is_one_of(character, "sStT")) ||
            (is_one_of(in->previous_literal, "fF") && is_one_of(character, "fFiIlL")));
}

static fr_status emit_literal(translator *in, int32_t character) {
    if (in->caseless_depth && may_fold_to_several(in, character)) {
        return refuse(in, "ignoring case, the text that ends in");
    }
    in->previous_literal = character;
    char escape[16];
    int size = snprintf(escape, sizeof escape, "\\x{%x}", (unsigned)character);
    return emit(in, (span){escape, (size_t)size});
}

/* \xHH, \x{H...} and \uHHHH. Past 7F, \xHH is a byte to Oniguruma and a character to PCRE2. */
static fr_status translate_code(translator *in, bool is_u) {
    bool braced = !is_u && take(in, "{");
    size_t first = in->offset;
    size_t most = is_u ? 4 : 2;
    size_t count = take_run(in, HEX_DIGITS, braced ? 6 : most);
    char digits[8] = {0};
    memcpy(digits, in->source.data + first, count);
    int32_t character = (int32_t)strtol(digits, NULL, 16);
    bool complete = braced ? count > 0 && take(in, "}") : count == most;
    if (!complete || (!braced && !is_u && character >= 0x80)) {
        return refuse(in, "the escape");
    }
    return emit_literal(in, character);
}

/* General categories only: for a script's name, the two libraries use different properties. */
static fr_status translate_property(translator *in) {
    if (take(in, "{") && take(in, "CLMNPSZ")) {
        take(in, "cdefiklmnopstu");
        if (take(in, "}")) {
            return in->caseless_depth ? refuse(in, "ignoring case, the property")
                                      : copy_construct(in);
        }
    }
    while (in->offset < in->source.size && take_character(in) != '}') {
    }
    return refuse(in, "the property");
}

static fr_status translate_set(translator *in, int32_t letter) {
    bool bare = in->class_depth > 0;
    if (in->caseless_depth && is_one_of(letter, "SD")) {
        return refuse(in, "ignoring case, the escape");
    }
    switch (letter) {
    case 's':
        return emit(in, bare ? SPAN(SPACES) : SPAN("[" SPACES "]"));
    case 'S':
        return emit(in, bare ? SPAN(NOT_SPACES) : SPAN("[^" SPACES "]"));
    default:
        return emit(in, letter == 'd' ? SPAN("\\p{Nd}") : SPAN("\\P{Nd}"));
    }
}

static fr_status translate_escape(translator *in) {
    static const char control_letters[] = "aefnrtv";
    static const char controls[] = "\a\033\f\n\r\t\v";
    int32_t letter = take_character(in);
    if (is_one_of(letter, control_letters)) {
        return emit_literal(in, controls[strchr(control_letters, letter) - control_letters]);
    }
    if (is_one_of(letter, "xu")) {
        return translate_code(in, letter == 'u');
    }
    if (is_one_of(letter, "pP")) {
        return translate_property(in);
    }
    if (is_one_of(letter, "sSdD")) {
        return translate_set(in, letter);
    }
    if (is_one_of(letter, "AzZ") && in->class_depth == 0) {
        return copy_construct(in);
    }
    bool is_letter = (letter | 0x20) >= 'a' && (letter | 0x20) <= 'z';
    if (letter < 0 || is_letter || is_one_of(letter, DIGITS)) {
        return refuse(in, "the escape");
    }
    return emit_literal(in, letter);
}

/* To Oniguruma a class inside a class is their union, so its brackets can be dropped. */
static fr_status open_class(translator *in) {
    bool nested = in->class_depth++ > 0;
    bool negated = take(in, "^");
    if (take(in, nested ? "]:-" : "]:") || (negated && (nested || in->caseless_depth))) {
        return refuse(in, "the class that starts");
    }
    in->previous_literal = 0;
    return nested ? FR_OK : copy_construct(in);
}

static fr_status close_class(translator *in) {
    if (--in->class_depth == 0) {
        in->previous_literal = 0;
        return copy_construct(in);
    }
    return take(in, "-") ? refuse(in, "the range") : FR_OK;
}

static fr_status translate_in_class(translator *in, int32_t character) {
    switch (character) {
    case ']':
        return close_class(in);
    case '-':
        if (take(in, "[")) {
            return refuse(in, "the range");
        }
        return next_is(in, "]") ? emit_literal(in, '-') : copy_construct(in);
    case '&':
        return take(in, "&") ? refuse(in, "the class intersection") : emit_literal(in, '&');
    default:
        return emit_literal(in, character);
    }
}

static fr_status open_group(translator *in) {
    in->group_depth++;
    if (take(in, "*")) {
        return refuse(in, "the group");
    }
    if (!take(in, "?") || take(in, ":=!>")) {
        return copy_construct(in);
    }
    if (take(in, "i")) {
        if (take(in, ":")) {
            in->caseless_depth = in->caseless_depth ? in->caseless_depth : in->group_depth;
            return copy_construct(in);
        }
    } else if (take(in, "<") && take(in, "=!")) {
        return copy_construct(in);
    }
    take_character(in);
    return refuse(in, "the group");
}

static fr_status close_group(translator *in) {
    if (in->group_depth-- == in->caseless_depth) {
        in->caseless_depth = 0;
    }
    return copy_construct(in);
}

/* To Oniguruma, {n,m}+ repeats the repeat, {n}? makes it optional, and {,m} starts from zero. */
static fr_status translate_brace(translator *in) {
    bool has_least = take_run(in, DIGITS, SIZE_MAX) > 0;
    bool has_comma = take(in, ",");
    bool has_most = take_run(in, DIGITS, SIZE_MAX) > 0;
    if (!(has_least || has_most) || !take(in, "}")) {
        in->offset = in->start + 1;
        return emit_literal(in, '{');
    }
    if (!has_least || take(in, has_comma ? "+" : "+?")) {
        return refuse(in, "the repeat");
    }
    return copy_construct(in);
}

static fr_status translate_construct(translator *in) {
    in->start = in->offset;
    int32_t character = take_character(in);
    if (character == '\\') {
        return translate_escape(in);
    }
    if (character == '[') {
        return open_class(in);
    }
    if (in->class_depth > 0) {
        return translate_in_class(in, character);
    }
    switch (character) {
    case '(':
        return open_group(in);
    case ')':
        return close_group(in);
    case '{':
        return translate_brace(in);
    case '|':
        in->previous_literal = 0;
        return copy_construct(in);
    default:
        return is_one_of(character, "^$.?*+") ? copy_construct(in) : emit_literal(in, character);
    }
}

fr_status regex_translate(span source, text_buffer *translated, fr_error *error) {
    translator in = {.source = source, .out = translated, .error = error};
    while (in.offset < source.size) {
        FR_TRY(translate_construct(&in));
    }
    return FR_OK;
}
