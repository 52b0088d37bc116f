/* Finds stop strings in text that arrives in pieces. The answer does not depend on where the pieces
 * are cut, and the time is linear in the text. */
#ifndef FERRULE_ENGINE_STOP_MATCHER_H
#define FERRULE_ENGINE_STOP_MATCHER_H

#include <ferrule/base.h>
#include <stdbool.h>

typedef struct stop_matcher {
    struct stop_pattern *patterns;
    int32_t count;
} stop_matcher;

/* Copies the strings, which must be UTF-8 and not empty. Whether or not it fails,
 * stop_matcher_free releases the matcher. */
fr_status stop_matcher_init(stop_matcher *matcher, const char *const *strings, int32_t count,
                            fr_error *error);
void stop_matcher_free(stop_matcher *matcher);

/* True if the piece completes a stop string, after which the matcher is spent. `excess` is then how
 * many bytes to drop from the end of all the text so far: the stop string and what follows it. Of
 * strings that end together, the longest counts. */
bool stop_matcher_feed(stop_matcher *matcher, const char *piece, size_t size, size_t *excess);

/* How many of the last bytes could still turn out to start a stop string. */
size_t stop_matcher_pending(const stop_matcher *matcher);

#endif
