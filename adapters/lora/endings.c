#include "endings.h"

#include <ferrule/kit/pattern.h>
#include <stdlib.h>
#include <string.h>

bool endings_reserve(endings *self, int32_t capacity) {
    self->all = calloc((size_t)capacity + 1, sizeof *self->all);
    self->found = calloc((size_t)capacity + 1, sizeof *self->found);
    return self->all && self->found;
}

/* A pattern with alternatives has no one ending. Nor has one that is not supported, so that every
 * search finds it and it is refused. */
static void write_ending(const char *pattern, char *backwards) {
    fr_kit_pattern read;
    if (strchr(pattern, '|') || !fr_kit_read_pattern(&read, pattern)) {
        return;
    }
    size_t end = strlen(pattern);
    end -= end && pattern[end - 1] == '$';
    while (end && strchr(FR_KIT_WORD ".-/", pattern[end - 1])) {
        char last = pattern[--end];
        bool escaped = end && pattern[end - 1] == '\\';
        *backwards++ = (char)(escaped ? '.' : last); /* each escape stands for one character */
        end -= escaped;
    }
}

bool endings_add(endings *self, const char *pattern) {
    char *backwards = calloc(strlen(pattern) + 1, 1);
    if (backwards) {
        write_ending(pattern, backwards);
        self->all[self->count] = (ending){pattern, self->count, backwards};
        self->count++;
    }
    return backwards != NULL;
}

static int by_text(const void *a, const void *b) {
    return strcmp(((const ending *)a)->backwards, ((const ending *)b)->backwards);
}

static int by_number(const void *a, const void *b) {
    return ((const ending *)a)->number - ((const ending *)b)->number;
}

static const ending *first_from(const ending *from, const ending *to, size_t depth, int letter) {
    while (from < to) {
        const ending *middle = from + (to - from) / 2;
        if (middle->backwards[depth] < letter) {
            from = middle + 1;
        } else {
            to = middle;
        }
    }
    return from;
}

/* The range holds the endings that agree with the name's last `depth` characters. */
static void collect(endings *self, const ending *from, const ending *to, const char *module,
                    size_t length, size_t depth) {
    for (; from < to && !from->backwards[depth]; from++) {
        self->found[self->found_count++] = *from;
    }
    if (from == to || depth == length) {
        return;
    }
    const char letters[] = {'.', module[length - 1 - depth]};
    for (int i = 0; i < (letters[1] == '.' ? 1 : 2); i++) {
        const ending *start = first_from(from, to, depth, letters[i]);
        collect(self, start, first_from(start, to, depth, letters[i] + 1), module, length,
                depth + 1);
    }
}

void endings_search(endings *self, const char *module) {
    self->found_count = 0;
    if (!self->count) {
        return;
    }
    if (!self->sorted) {
        qsort(self->all, (size_t)self->count, sizeof *self->all, by_text);
        self->sorted = true;
    }
    collect(self, self->all, self->all + self->count, module, strlen(module), 0);
    qsort(self->found, (size_t)self->found_count, sizeof *self->found, by_number);
}

void endings_free(endings *self) {
    for (int32_t i = 0; i < self->count; i++) {
        free(self->all[i].backwards);
    }
    free(self->all);
    free(self->found);
}
