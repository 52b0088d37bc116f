/* A drafter without weights: it guesses that the text goes on as it did the last time that its
 * final few tokens came together. That suits editing, quoting and code. */
#include <ferrule/ext/drafter.h>
#include <ferrule/plugin.h>
#include <stdlib.h>

enum { DEFAULT_DRAFTS = 4, DEFAULT_SHORTEST = 2, DEFAULT_LONGEST = 4, MOST_LONGEST = 64 };

typedef struct match_lengths {
    int32_t shortest;
    int32_t longest;
} match_lengths;

/* How many tokens before `end` equal the last ones of the history. */
static int32_t matching_tokens(const int32_t *history, int32_t length, int32_t end, int32_t most) {
    int32_t count = 0;
    while (count < most && count < end && history[end - 1 - count] == history[length - 1 - count]) {
        count++;
    }
    return count;
}

static int32_t propose(const void *data, const int32_t *history, int32_t length, int32_t wanted,
                       int32_t *drafts) {
    const match_lengths *lengths = data;
    int32_t best = lengths->shortest - 1;
    int32_t source = 0;
    for (int32_t end = length - 1; end > 0 && best < lengths->longest; end--) {
        int32_t count = matching_tokens(history, length, end, lengths->longest);
        if (count > best) {
            best = count;
            source = end;
        }
    }
    /* A copy that reaches the end of the history goes on into its own drafts, as a repetition
     * would. */
    for (int32_t i = 0; source > 0 && i < wanted; i++) {
        drafts[i] = history[source + i % (length - source)];
    }
    return source > 0 ? wanted : 0;
}

static void build(fr_graph *g, const fr_draft_target *target, fr_drafter *drafter) {
    (void)target;
    match_lengths *lengths = malloc(sizeof *lengths);
    if (!lengths) {
        fr_refuse(g, FR_OUT_OF_MEMORY, "out of host memory");
        return;
    }
    int32_t shortest = fr_config_integer_or(g, "shortest", 1, MOST_LONGEST, 0);
    lengths->longest =
        fr_config_integer_or(g, "longest", shortest ? shortest : 1, MOST_LONGEST,
                             shortest > DEFAULT_LONGEST ? shortest : DEFAULT_LONGEST);
    lengths->shortest = shortest                              ? shortest
                        : lengths->longest < DEFAULT_SHORTEST ? 1
                                                              : DEFAULT_SHORTEST;
    drafter->drafts = DEFAULT_DRAFTS;
    drafter->propose = propose;
    drafter->data = lengths;
    drafter->release = free;
    (void)snprintf(drafter->summary, sizeof drafter->summary,
                   "looks for matches of %d to %d tokens", lengths->shortest, lengths->longest);
}

static void register_all(fr_registry *registry) {
    static const fr_drafter_hook hook = {FR_SIZED(fr_drafter_hook), .name = "ngram",
                                         .build = build};
    fr_add_hook(registry, NULL, FR_DRAFTER_HOOK, &hook, FR_REQUIRED);
}

FR_PLUGIN("ngram", FERRULE_VERSION, register_all)
