/* The slots for models that embed, and their layers that take each sequence whole. */
#include "graph/builder.h"

#include <inttypes.h>

static int32_t embeds(fr_graph *handle) { return graph_of(handle)->embeds; }

static void set_hidden(fr_graph *handle, fr_value hidden, int64_t vocabulary) {
    graph *g = graph_of(handle);
    if (g->sealed || g->attaching) {
        builder_fail(g, FR_PLUGIN_ERROR, "a hook cannot change the hidden states");
    } else if (vocabulary < 1 || vocabulary > MAX_WIDTH) {
        builder_fail(g, FR_BAD_FILE, "the vocabulary has %" PRId64 " tokens; the range is 1 to %d",
                     vocabulary, MAX_WIDTH);
    } else if (builder_operand(g, hidden, "fr_set_hidden") && !g->logits) {
        g->vocabulary = (int32_t)vocabulary;
    }
    g->hidden = builder_ok(g) ? hidden.id : 0;
}

static fr_value add_over_sequences(graph *g, node added) {
    if (g->attaching && !g->embeds) {
        builder_fail(g, FR_PLUGIN_ERROR, "only a model that embeds can take its sequences whole");
    }
    g->whole_sequences = true;
    return builder_add(g, added);
}

static fr_value embed_by_count(fr_graph *handle, fr_value table, int32_t padding) {
    graph *g = graph_of(handle);
    const tensor *rows = builder_tensor(g, table, true, "an embedding table");
    if (!rows) {
        return (fr_value){0};
    }
    if (padding < 0 || padding >= rows->rows) {
        return builder_fail(g, FR_BAD_FILE, "the table %s has no row %d, for the padding",
                            rows->name, padding);
    }
    return add_over_sequences(
        g, (node){NODE_EMBED, rows->columns, .embed = {table.id, true, true, padding}});
}

static void check_bias(graph *g, const fr_bidirectional_desc *desc, int32_t heads) {
    tensor *bias = builder_tensor(g, desc->bias, true, "attention's bias");
    const tensor *buckets = builder_tensor(g, desc->buckets, false, "attention's buckets");
    if (!bias || !buckets) {
        return;
    }
    bool fits = bias->columns == heads && tensor_elements(bias) <= INT32_MAX &&
                buckets->kind == TENSOR_CONSTANT && buckets->columns % 2 == 1;
    for (int32_t i = 0; fits && i < buckets->columns; i++) {
        float bucket = buckets->elements[i];
        fits = bucket >= 0 && bucket < (float)bias->rows && bucket == floorf(bucket);
    }
    if (!fits) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "attention's bias needs a column for each of %d heads, and a constant that "
                     "lists an odd number of its rows",
                     heads);
    }
    bias->needs_float32 = true;
}

static fr_value bidirectional_attention(fr_graph *handle, fr_value queries, fr_value keys,
                                        fr_value values, const fr_bidirectional_desc *theirs) {
    graph *g = graph_of(handle);
    fr_bidirectional_desc desc;
    if (!builder_import(g, &desc, sizeof desc, theirs, "fr_bidirectional_desc") ||
        !builder_check_attention(g, desc.head_size, queries, keys, values)) {
        return (fr_value){0};
    }
    int32_t width = graph_node(g, queries.id)->width;
    if (desc.window < 0 || !is_non_negative(desc.scale) || !is_non_negative(desc.soft_cap)) {
        return builder_fail(g, FR_BAD_FILE, "attention's window, scale or soft cap is negative");
    }
    if (desc.bias.id || desc.buckets.id) {
        check_bias(g, &desc, width / desc.head_size);
    }
    desc.scale = desc.scale != 0 ? desc.scale : (float)(1 / sqrt(desc.head_size));
    return add_over_sequences(
        g,
        (node){
            NODE_BIDIRECTIONAL, width, 3, {queries.id, keys.id, values.id}, .bidirectional = desc});
}

void add_encoder_slots(fr_graph_api *api) {
    api->wants_embeddings = embeds;
    api->set_hidden = set_hidden;
    api->embed_by_count = embed_by_count;
    api->bidirectional_attention = bidirectional_attention;
}
