/* An encoder and a pooler that are not the bundled ones. They make the mistake that pooler.json and
 * the config name. */
#include <ferrule/ext/pooling.h>
#include <ferrule/plugin.h>
#include <string.h>

static int32_t makes(fr_graph *g, const char *mistake) {
    return strcmp(fr_config_string_or(g, "mistake", ""), mistake) == 0;
}

static void build_encoder(fr_graph *g, const void *data) {
    (void)data;
    fr_set_context(g, 9);
    fr_value table = fr_matrix(g, "table", 20, 16);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    fr_bidirectional_desc desc = {.head_size = 8};
    if (makes(g, "bucket")) {
        desc.bias = fr_matrix(g, "bias", 3, 2);
        desc.buckets = fr_constant(g, (const float[]){0, 1, 3}, 3);
    }
    if (makes(g, "row")) {
        x = fr_add(g, x, fr_row(g, table, 20));
    }
    if (makes(g, "positions")) {
        x = fr_add(g, x, fr_embed_by_count(g, table, 11));
    }
    x = fr_bidirectional_attention(g, x, x, x, desc);
    if (makes(g, "logits")) {
        fr_set_logits(g, x);
    } else {
        fr_set_hidden(g, x, 20);
    }
}

static void build_pooler(fr_graph *g, const fr_pooling_target *target, fr_pooler *pooler) {
    target->read_config(g, "pooler.json");
    fr_value top = target->pool(g, makes(g, "function") ? 9 : FR_POOL_MAX, target->hidden);
    if (makes(g, "twice")) {
        top = target->pool(g, FR_POOL_MEAN, top);
    }
    if (!makes(g, "nothing")) {
        pooler->embedding = fr_scale(g, top, (float)fr_config_real(g, "factor"));
    }
}

static void register_all(fr_registry *registry) {
    static const fr_pooling_hook hook = {FR_SIZED(fr_pooling_hook), .name = "scaled-maximum",
                                         .marker_file = "pooler.json", .build = build_pooler};
    fr_add_architecture(registry,
                        (fr_architecture){.model_type = "encoder", .build = build_encoder});
    fr_add_hook(registry, NULL, FR_POOLING_HOOK, &hook, FR_REQUIRED);
}

FR_PLUGIN("pooler", "1", register_all)
