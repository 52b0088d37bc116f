/* Finds, among many patterns, the few that can match a module's name, by how they end. A config may
 * have a pattern for each module, and trying every pair would take quadratic time. */
#ifndef FERRULE_LORA_ENDINGS_H
#define FERRULE_LORA_ENDINGS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct ending {
    const char *pattern;
    int32_t number;  /* in the order of adding */
    char *backwards; /* what a match must end with; a dot is any character */
} ending;

/* Starts from zeroes. */
typedef struct endings {
    ending *all;
    int32_t count;
    ending *found; /* by the last search, in the order of adding */
    int32_t found_count;
    bool sorted;
} endings;

/* These give false if memory ran out. A pattern must outlive the set. */
bool endings_reserve(endings *self, int32_t capacity);
bool endings_add(endings *self, const char *pattern);

void endings_search(endings *self, const char *module);
void endings_free(endings *self);

#endif
