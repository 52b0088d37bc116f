/* Python's regular expressions, as far as configs use them to pick modules by ASCII names:
 *
 *   characters   letters, digits, _ - / , and space; . \d \w \. \_ \-; classes [...] and [^...]
 *   structure    (...) (?:...) | ^ $
 *   repeats      * + ?, and on a character {m} {m,} {m,n}; each may be lazy
 *
 * Anything else is refused. All paths through a pattern advance together, so matching allocates
 * nothing, cannot fail, and takes time in proportion to the name's length. */
#ifndef FERRULE_KIT_PATTERN_H
#define FERRULE_KIT_PATTERN_H

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define FR_KIT_DIGITS "0123456789"
#define FR_KIT_WORD FR_KIT_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

enum { FR_KIT_MAX_PATTERN = 512, FR_KIT_MAX_PATTERN_STEPS = 1024 };

typedef struct fr_kit_pattern_step {
    uint8_t takes[32]; /* a bit for each byte */
    int16_t link;      /* from ( or | to the group's next | or ), and from ) back to its ( */
    char kind;         /* one of ( | ) ^ $, or 0 for a character */
    char repeat;       /* one of * + ?, or 0. That of a group is on its ) */
} fr_kit_pattern_step;

typedef struct fr_kit_pattern {
    int32_t count;
    fr_kit_pattern_step steps[FR_KIT_MAX_PATTERN_STEPS];
} fr_kit_pattern;

/* Reading. Each of these gives the text after what it read, or NULL to refuse the pattern. */

static inline void fr_kit_pattern_allow(fr_kit_pattern_step *step, int first, int last) {
    for (int byte = first; byte <= last; byte++) {
        step->takes[byte / 8] |= (uint8_t)(1 << byte % 8);
    }
}

/* An escape, or one of the characters that are `plain` in this place. */
static inline const char *fr_kit_pattern_member(fr_kit_pattern_step *step, const char *at,
                                                const char *plain) {
    if (at[0] == '\\' && (at[1] == 'd' || at[1] == 'w')) {
        for (const char *each = at[1] == 'd' ? FR_KIT_DIGITS : FR_KIT_WORD; *each; each++) {
            fr_kit_pattern_allow(step, *each, *each);
        }
        return at + 2;
    }
    if (*at == '\\') {
        plain = "._-";
        at++;
    }
    if (!*at || !strchr(plain, *at)) {
        return NULL;
    }
    fr_kit_pattern_allow(step, *at, *at);
    return at + 1;
}

/* From after the [. A hyphen stands between two letters or digits, or at either end. */
static inline const char *fr_kit_pattern_class(fr_kit_pattern_step *step, const char *at) {
    uint8_t inverts = *at == '^' ? UINT8_MAX : 0;
    const char *first = at += inverts != 0;
    do {
        if (*at && strchr(FR_KIT_WORD, *at) && at[1] == '-' && at[2] >= *at &&
            strchr(FR_KIT_WORD, at[2])) {
            fr_kit_pattern_allow(step, at[0], at[2]);
            at += 3;
        } else if (*at == '-' && at != first && at[1] != ']') {
            return NULL;
        } else {
            at = fr_kit_pattern_member(step, at, FR_KIT_WORD "-/, .|");
        }
    } while (at && *at != ']');
    for (size_t i = 0; i < sizeof step->takes; i++) {
        step->takes[i] ^= inverts;
    }
    return at ? at + 1 : NULL;
}

/* From after the {. Writes the last step out as many times as it may be taken. */
static inline const char *fr_kit_pattern_count(fr_kit_pattern *pattern, const char *at) {
    size_t digits = strspn(at, FR_KIT_DIGITS);
    const char *second = at[digits] == ',' ? at + digits + 1 : at;
    const char *end = second + strspn(second, FR_KIT_DIGITS);
    if (digits < 1 || digits > 3 || end - second > 3 || *end != '}') {
        return NULL;
    }
    long least = strtol(at, NULL, 10);
    long most = end == second ? least + 1 : strtol(second, NULL, 10);
    fr_kit_pattern_step step = pattern->steps[--pattern->count];
    if (most < least || pattern->count + most > FR_KIT_MAX_PATTERN_STEPS) {
        return NULL;
    }
    for (long i = 0; i < most; i++) {
        step.repeat = (char)(i < least ? 0 : end == second ? '*' : '?');
        pattern->steps[pattern->count++] = step;
    }
    return end + 1;
}

/* A repeat of the last step, if there is one. A lazy repeat matches the same names. */
static inline const char *fr_kit_pattern_repeat(fr_kit_pattern *pattern, const char *at) {
    fr_kit_pattern_step *last = &pattern->steps[pattern->count - 1];
    if (*at == '{' && !last->kind) {
        at = fr_kit_pattern_count(pattern, at + 1);
    } else if (*at && strchr("*+?", *at) && (!last->kind || last->kind == ')')) {
        last->repeat = *at++;
    } else {
        return at;
    }
    return at && *at == '?' ? at + 1 : at;
}

/* One step without its repeat. */
static inline const char *fr_kit_pattern_atom(fr_kit_pattern_step *step, const char *at) {
    memset(step, 0, sizeof *step);
    if (strchr("(|)^$", *at)) {
        step->kind = *at;
        return at + (strncmp(at, "(?:", 3) == 0 ? 3 : 1);
    }
    if (*at == '.') {
        memset(step->takes, UINT8_MAX, sizeof step->takes);
        return at + 1;
    }
    return *at == '[' ? fr_kit_pattern_class(step, at + 1)
                      : fr_kit_pattern_member(step, at, FR_KIT_WORD "-/, ");
}

/* Gives 0 for a pattern that is malformed, too long or not supported. */
static inline int32_t fr_kit_read_pattern(fr_kit_pattern *pattern, const char *text) {
    /* The whole is one group. Until a group ends, its latest ( or | links to its (. */
    int16_t latest[FR_KIT_MAX_PATTERN + 1] = {0};
    int32_t depth = 0;
    fr_kit_pattern_step *steps = pattern->steps;
    fr_kit_pattern_atom(steps, "(");
    pattern->count = 1;
    const char *at = strlen(text) <= FR_KIT_MAX_PATTERN ? text : NULL;
    while (at && depth >= 0 && pattern->count < FR_KIT_MAX_PATTERN_STEPS) {
        int32_t ended = !*at;
        int16_t index = (int16_t)pattern->count++;
        fr_kit_pattern_step *step = &steps[index];
        at = fr_kit_pattern_atom(step, ended ? ")" : at);
        if (step->kind == '(') {
            step->link = latest[++depth] = index;
        } else if (step->kind == '|' || step->kind == ')') {
            step->link = steps[latest[depth]].link;
            steps[latest[depth]].link = index;
            latest[depth] = index;
            depth -= step->kind == ')';
        }
        if (ended) {
            return depth < 0;
        }
        at = at ? fr_kit_pattern_repeat(pattern, at) : NULL;
    }
    return 0;
}

/* Marks a step, and all that follow from it without taking the character at `at`. */
static inline void fr_kit_pattern_reach(const fr_kit_pattern *pattern, int32_t index,
                                        const char *name, const char *at, uint8_t *reached) {
    for (; !reached[index]; index++) {
        reached[index] = 1;
        if (index == pattern->count) {
            return;
        }
        const fr_kit_pattern_step *step = &pattern->steps[index];
        if (step->kind == '(') {
            int32_t end = step->link;
            for (; pattern->steps[end].kind == '|'; end = pattern->steps[end].link) {
                fr_kit_pattern_reach(pattern, end + 1, name, at, reached);
            }
            if (pattern->steps[end].repeat == '*' || pattern->steps[end].repeat == '?') {
                fr_kit_pattern_reach(pattern, end + 1, name, at, reached);
            }
        } else if (step->kind == '|') {
            index = step->link - 1;
        } else if (step->kind == ')' && (step->repeat == '*' || step->repeat == '+')) {
            fr_kit_pattern_reach(pattern, step->link, name, at, reached);
        } else if ((step->kind == '^' && at != name) || (step->kind == '$' && *at) ||
                   (!step->kind && step->repeat != '*' && step->repeat != '?')) {
            return;
        }
    }
}

/* Whether it matches the whole name, or with `after_dots` also all that follows one of its dots. */
static inline int32_t fr_kit_pattern_matches(const fr_kit_pattern *pattern, const char *name,
                                             int32_t after_dots) {
    uint8_t before[FR_KIT_MAX_PATTERN_STEPS + 1];
    uint8_t reached[FR_KIT_MAX_PATTERN_STEPS + 1] = {0};
    fr_kit_pattern_reach(pattern, 0, name, name, reached);
    for (const char *at = name; *at;) {
        uint8_t byte = (uint8_t)*at++;
        memcpy(before, reached, (size_t)pattern->count);
        memset(reached, 0, (size_t)pattern->count + 1);
        for (int32_t i = 0; i < pattern->count; i++) {
            const fr_kit_pattern_step *step = &pattern->steps[i];
            if (before[i] && step->takes[byte / 8] >> byte % 8 & 1) {
                fr_kit_pattern_reach(pattern, i + 1, name, at, reached);
                reached[i] |= step->repeat == '*' || step->repeat == '+';
            }
        }
        if (after_dots && byte == '.') {
            fr_kit_pattern_reach(pattern, 0, name, at, reached);
        }
    }
    return reached[pattern->count];
}

#endif
