/* The slot for latent attention. */
#include "graph/builder.h"

static void check_size(graph *g, const char *name, int32_t size, int32_t most) {
    if (size < 8 || size > most || size % 8 != 0) {
        builder_fail(g, FR_UNSUPPORTED,
                     "latent attention's %s is %d; it must be a multiple of 8, up to %d", name,
                     size, most);
    }
}

static fr_value latent_attention(fr_graph *handle, fr_value queries, fr_value compressed,
                                 const fr_latent_attention_desc *theirs) {
    graph *g = graph_of(handle);
    fr_latent_attention_desc desc;
    int32_t width = builder_operand(g, queries, "latent attention");
    int32_t entry = builder_operand(g, compressed, "latent attention");
    if (!builder_import(g, &desc, sizeof desc, theirs, "fr_latent_attention_desc")) {
        return (fr_value){0};
    }
    const tensor *expansion = builder_tensor(g, desc.expansion, true, "the expansion");
    if (!expansion) {
        return (fr_value){0};
    }
    int32_t rotary = entry - expansion->columns;
    check_size(g, "key size", desc.key_size, FRK_MAX_EXPANDED_SIZE);
    check_size(g, "value size", desc.value_size, FRK_MAX_EXPANDED_SIZE);
    check_size(g, "latent size", expansion->columns, FRK_MAX_HEAD_SIZE);
    check_size(g, "rotary size", rotary, FRK_MAX_ROTARY_SIZE);
    builder_vector(g, desc.frequencies, rotary / 2, "the vector of frequencies");
    tensor *gain = builder_vector(g, desc.gain, expansion->columns, "the latent's gain");
    if (!gain) {
        return (fr_value){0};
    }
    gain->is_gain = true;
    int32_t heads = width / (desc.key_size + rotary);
    if (width % (desc.key_size + rotary) != 0 ||
        expansion->rows != heads * (desc.key_size + desc.value_size)) {
        return builder_fail(g, FR_PLUGIN_ERROR,
                            "queries of %d elements and an expansion of %d rows are not the same "
                            "number of heads",
                            width, expansion->rows);
    }
    if (!is_non_negative(desc.scale) || !is_non_negative(desc.epsilon)) {
        return builder_fail(g, FR_BAD_FILE, "latent attention's scale or epsilon is negative");
    }
    desc.scale = desc.scale != 0 ? desc.scale : (float)(1 / sqrt(desc.key_size + rotary));
    desc.magnitude = desc.magnitude != 0 ? desc.magnitude : 1;
    fr_value stored =
        builder_add(g, (node){NODE_LATENT_STORE, entry, 1, {compressed.id}, .latent = {desc}});
    return builder_add(g, (node){NODE_LATENT_ATTENTION,
                                 heads * desc.value_size,
                                 2,
                                 {queries.id, stored.id},
                                 .latent = {desc}});
}

void add_latent_slots(fr_graph_api *api) { api->latent_attention = latent_attention; }
