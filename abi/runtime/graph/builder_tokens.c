/* Tokens that a prompt may not hold, and the rows that stand in for theirs. */
#include "graph/builder.h"

#include <stdlib.h>

const char *graph_token_refusal(const graph *g, int32_t token) {
    for (size_t i = 0; i < g->refused_tokens.count; i++) {
        if (g->refused_tokens.items[i].id == token) {
            return g->refused_tokens.items[i].reason;
        }
    }
    return NULL;
}

static bool has_embedded(const graph *g) {
    for (size_t i = 0; i < g->nodes.count; i++) {
        if (g->nodes.items[i].kind == NODE_EMBED) {
            return true;
        }
    }
    return false;
}

static void refuse_token(fr_graph *handle, int32_t token, int32_t stand_in, const char *reason) {
    graph *g = graph_of(handle);
    if (token < 0 || stand_in < 0 || !reason || g->sealed || has_embedded(g)) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "fr_refuse_token takes two token ids and a reason, before fr_embed");
    }
    if (!builder_ok(g) || !reason || graph_token_refusal(g, token)) {
        return;
    }
    refused_token added = {token, stand_in, strdup(reason)};
    if (!added.reason || !ARRAY_PUSH(&g->refused_tokens, added)) {
        free(added.reason);
        builder_fail_memory(g);
    }
}

static bool is_replaced_by(const refused_token *token, int32_t stand_in) {
    return token->stand_in == stand_in && token->id != stand_in;
}

static bool is_first_to_need_its_stand_in(const graph *g, size_t index) {
    const refused_token *tokens = g->refused_tokens.items;
    size_t first = 0;
    while (first <= index && !is_replaced_by(&tokens[first], tokens[index].stand_in)) {
        first++;
    }
    return first == index;
}

/* For each token, the weights of its own row and of the stand-in's: (1, 0) or (0, 1). */
static fr_value choices(graph *g, int32_t tokens, int32_t stand_in) {
    float(*weights)[2] = calloc((size_t)tokens, sizeof *weights);
    for (int32_t id = 0; weights && id < tokens; id++) {
        weights[id][0] = 1;
    }
    for (size_t i = 0; weights && i < g->refused_tokens.count; i++) {
        const refused_token *token = &g->refused_tokens.items[i];
        if (is_replaced_by(token, stand_in) && token->id < tokens) {
            weights[token->id][0] = 0;
            weights[token->id][1] = 1;
        }
    }
    fr_value table = builder_constant_matrix(g, (float *)weights, tokens, 2);
    return builder_add(g, (node){NODE_EMBED, 2, .embed = {table.id}});
}

/* On the device, because a step can take its tokens from the one before without the host. */
fr_value builder_apply_stand_ins(graph *g, fr_value embedded, fr_value table) {
    fr_graph *h = &g->handle;
    for (size_t i = 0; i < g->refused_tokens.count && builder_ok(g); i++) {
        int32_t stand_in = g->refused_tokens.items[i].stand_in;
        const tensor *rows = graph_tensor(g, table.id);
        if (stand_in >= rows->rows) {
            return builder_fail(g, FR_BAD_FILE, "the table %s has no row for the token %d",
                                rows->name, stand_in);
        }
        if (is_first_to_need_its_stand_in(g, i)) {
            fr_value choice = choices(g, rows->rows, stand_in);
            fr_value own = fr_multiply(h, embedded, fr_slice(h, choice, 0, 1));
            fr_value row = builder_derive_row(g, table, stand_in);
            embedded = fr_add(h, own, fr_multiply(h, row, fr_slice(h, choice, 1, 1)));
        }
    }
    return embedded;
}

void add_token_slots(fr_graph_api *api) { api->refuse_token = refuse_token; }
