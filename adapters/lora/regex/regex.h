/* As much of <regex.h> as kit/peft.h uses, over PCRE2. The build puts this before the system's,
 * because glibc's regcomp and regexec leak when memory runs out. Both set errno if it does. */
#ifndef FERRULE_LORA_REGEX_H
#define FERRULE_LORA_REGEX_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <errno.h>
#include <pcre2.h>
#include <stdlib.h>

enum { REG_EXTENDED = 1, REG_NOSUB = 2 };

typedef pcre2_code *regex_t;

static inline int regcomp(regex_t *compiled, const char *pattern, int flags) {
    (void)flags;
    int code;
    PCRE2_SIZE offset;
    *compiled = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_NO_AUTO_CAPTURE,
                              &code, &offset, NULL);
    return !*compiled;
}

/* This matcher never backtracks, so no pattern takes exponential time. */
static inline int regexec(const regex_t *compiled, const char *text, size_t count, void *groups,
                          int flags) {
    (void)count, (void)groups, (void)flags;
    enum { FIRST_SPACE = 1 << 8, MOST_SPACE = 1 << 16 };
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    int result = PCRE2_ERROR_DFA_WSSIZE;
    for (size_t size = FIRST_SPACE; result == PCRE2_ERROR_DFA_WSSIZE && size <= MOST_SPACE;
         size *= 4) {
        int *space = malloc(size * sizeof *space);
        result = match && space
                     ? pcre2_dfa_match(*compiled, (PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, 0, 0,
                                       match, NULL, space, size)
                     : PCRE2_ERROR_NOMEMORY;
        free(space);
    }
    pcre2_match_data_free(match);
    errno = result < 0 && result != PCRE2_ERROR_NOMATCH ? ENOMEM : 0;
    return result < 0;
}

static inline void regfree(regex_t *compiled) { pcre2_code_free(*compiled); }

#endif
