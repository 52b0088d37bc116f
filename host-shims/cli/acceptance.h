/* How many drafts an engine has verified and accepted, at each position in a round. */
#ifndef FERRULE_CLI_ACCEPTANCE_H
#define FERRULE_CLI_ACCEPTANCE_H

#include "tree.h"

typedef struct acceptance {
    size_t positions; /* 0 without a drafter */
    int64_t verified[FR_MAX_DRAFTS];
    int64_t accepted[FR_MAX_DRAFTS];
} acceptance;

/* Adds the totals in an engine's statistics, or with a sign of -1 takes them off. */
void acceptance_add(acceptance *self, const json_object *statistics, int sign);

/* A list, with a map of "verified" and "accepted" for each position. */
json_object *acceptance_list(const acceptance *self);

/* That list as "9 of 12 (75%), 3 of 11 (27%)". The caller frees it. */
char *acceptance_text(const json_object *list);

#endif
