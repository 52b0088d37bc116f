/* A drafter that knows the text to come, and is right for as many tokens as its config says.
 *
 *   texts   lists of tokens, prompts included, no two starting alike
 *   right   how many drafts are right; at history length n, entry n modulo the list's length
 *   fault   "token" or "count", to break the hook's rules
 */
#include <ferrule/ext/drafter.h>
#include <ferrule/plugin.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TEXTS = 32, MAX_LENGTH = 512 };

typedef struct script {
    int32_t texts[MAX_TEXTS][MAX_LENGTH];
    int32_t text_count;
    int32_t right[MAX_LENGTH];
    int32_t right_count;
    int32_t vocabulary;
    int32_t token_excess;
    int32_t count_excess;
} script;

static int32_t propose(const void *data, const int32_t *history, int32_t length, int32_t wanted,
                       int32_t *drafts) {
    const script *s = data;
    for (int32_t t = 0; t < s->text_count && length + wanted <= MAX_LENGTH; t++) {
        if (s->texts[t][0] == history[0]) {
            for (int32_t i = 0; i < wanted; i++) {
                int32_t error = i == s->right[length % s->right_count];
                drafts[i] = (s->texts[t][length + i] + error) % s->vocabulary + s->token_excess;
            }
            return wanted + s->count_excess;
        }
    }
    return 0;
}

static int32_t read_list(fr_graph *g, const char *key, int32_t *values) {
    int32_t count = fr_config_length(g, key);
    for (int32_t i = 0; i < count && i < MAX_LENGTH; i++) {
        char entry[64];
        (void)snprintf(entry, sizeof entry, "%s.%d", key, i);
        values[i] = (int32_t)fr_config_integer(g, entry, 0, INT32_MAX);
    }
    return count;
}

static void build(fr_graph *g, const fr_draft_target *target, fr_drafter *drafter) {
    script *s = calloc(1, sizeof *s);
    if (!s) {
        fr_refuse(g, FR_OUT_OF_MEMORY, "out of host memory");
        return;
    }
    for (; s->text_count < fr_config_length(g, "texts") && s->text_count < MAX_TEXTS;
         s->text_count++) {
        char key[32];
        (void)snprintf(key, sizeof key, "texts.%d", s->text_count);
        read_list(g, key, s->texts[s->text_count]);
    }
    const char *fault = fr_config_string_or(g, "fault", "");
    s->right_count = read_list(g, "right", s->right);
    s->vocabulary = target->vocabulary;
    s->token_excess = strcmp(fault, "token") == 0 ? target->vocabulary : 0;
    s->count_excess = strcmp(fault, "count") == 0;
    drafter->drafts = 4;
    drafter->propose = propose;
    drafter->data = s;
    drafter->release = free;
}

static void register_all(fr_registry *registry) {
    static const fr_drafter_hook hook = {FR_SIZED(fr_drafter_hook), .name = "scripted",
                                         .build = build};
    fr_add_hook(registry, NULL, FR_DRAFTER_HOOK, &hook, FR_REQUIRED);
}

FR_PLUGIN("scripted", "1", register_all)
