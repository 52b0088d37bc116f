/* Cache groups: attention metadata derived from each layer's own shape, then overridden. */
#include "graph/graph.h"

#include <ferrule/kit/error.h>

/* With shorter splits, a small batch in exact mode soon needs two waves of a GPU's blocks. */
/* CUDA's exact prefill has a faster kernel for just this split. */
enum { DEFAULT_BLOCK_SIZE = 16, DEFAULT_SPLIT_TOKENS = 384 };

static cache_group derive_group(const graph *g, const node *attention, fr_dtype compute) {
    int32_t stored_width = graph_node(g, attention->inputs[1])->width;
    cache_group group = {
        "", 0, {.block_size = DEFAULT_BLOCK_SIZE, .type = compute}, FR_CAPTURE_ALWAYS};
    frk_cache_group *shape = &group.shape;
    if (attention->kind == NODE_LATENT_ATTENTION) {
        shape->heads = attention->width / attention->latent.desc.value_size;
        shape->head_size = stored_width;
        shape->latent_size = graph_node(g, attention->latent.desc.gain.id)->width;
    } else {
        const fr_attention_desc *desc = &attention->attention;
        group.label = desc->label;
        shape->heads = attention->width / desc->head_size;
        shape->head_size = desc->head_size;
        shape->window = desc->window < g->context ? desc->window : 0;
    }
    shape->kv_heads = stored_width / shape->head_size;
    shape->split_tokens = DEFAULT_SPLIT_TOKENS;
    shape->heads_per_task =
        shape->latent_size ? FRK_MAX_LATENT_HEADS_PER_TASK : FRK_MAX_HEADS_PER_TASK;
    while (shape->heads / shape->kv_heads % shape->heads_per_task != 0) {
        shape->heads_per_task--;
    }
    group.of_drafter = graph_is_drafting(g, attention->inputs[1]);
    return group;
}

static bool is_same_group(const cache_group *a, const cache_group *b) {
    return a->shape.heads == b->shape.heads && a->shape.kv_heads == b->shape.kv_heads &&
           a->shape.head_size == b->shape.head_size && a->shape.window == b->shape.window &&
           a->shape.latent_size == b->shape.latent_size && a->of_drafter == b->of_drafter &&
           strcmp(a->label, b->label) == 0;
}

static fr_status add_layer(graph *g, node *attention, fr_dtype compute, fr_error *error) {
    node *keys = graph_node(g, attention->inputs[1]);
    if (keys->kind == NODE_STORE && keys->store.placed) {
        return FR_OK;
    }
    cache_group derived = derive_group(g, attention, compute);
    size_t index = 0;
    while (index < g->groups.count && !is_same_group(&g->groups.items[index], &derived)) {
        index++;
    }
    if (index == g->groups.count && !ARRAY_PUSH(&g->groups, derived)) {
        return FR_FAIL_MEMORY(error);
    }
    frk_cache_layer place = {(int32_t)index, g->groups.items[index].layer_count++};
    if (attention->kind == NODE_LATENT_ATTENTION) {
        keys->latent.cache = attention->latent.cache = place;
    } else {
        keys->store.cache = graph_node(g, attention->inputs[2])->store.cache = place;
        keys->store.placed = true;
    }
    return FR_OK;
}

/* Returns the setting that cannot be honoured, with its rule, or NULL. */
static const char *override_fault(const fr_group_override *changes, const frk_cache_group *shape,
                                  bool needs_float32) {
    if (changes->block_size < 0 || changes->block_size > MAX_BLOCK_SIZE) {
        return "block_size must be from 1 to 65536";
    }
    if (changes->cache_dtype < FR_DTYPE_DEFAULT || changes->cache_dtype > FR_BFLOAT16) {
        return "cache_dtype must be float32, float16 or bfloat16";
    }
    if (needs_float32 && changes->cache_dtype > FR_FLOAT32) {
        return "cache_dtype cannot be narrower when the host asks for dtype float32";
    }
    if (changes->split_tokens < 0 || changes->split_tokens > MAX_CONTEXT ||
        changes->split_tokens % FRK_SPLIT_MULTIPLE != 0) {
        return "split_tokens must be a multiple of 16, up to 2^24";
    }
    if (changes->heads_per_task < 0 || changes->heads_per_task > FRK_MAX_HEADS_PER_TASK ||
        (changes->heads_per_task && shape->heads / shape->kv_heads % changes->heads_per_task)) {
        return "heads_per_task must be at most 8 and divide the query heads of a key head";
    }
    if (changes->graph_capture < FR_CAPTURE_DEFAULT || changes->graph_capture > FR_CAPTURE_NEVER) {
        return "graph_capture must be always, uniform decode or never";
    }
    return NULL;
}

static void replace_if_set(int32_t *setting, int32_t change) {
    if (change) {
        *setting = change;
    }
}

static fr_status override_group(graph *g, size_t index, const fr_metadata_hook *hook,
                                bool needs_float32, fr_error *error) {
    cache_group *group = &g->groups.items[index];
    frk_cache_group *shape = &group->shape;
    fr_group_override *changes = &group->overrides;
    fr_group_info info = {sizeof info,     group->layer_count, group->label, shape->heads,
                          shape->kv_heads, shape->head_size,   shape->window};
    changes->struct_size = sizeof *changes;
    hook->override_group(&g->handle, &info, changes);
    FR_TRY(graph_status(g, error));
    const char *fault = override_fault(changes, shape, needs_float32);
    if (fault) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "the plugin's override for cache group %zu (\"%s\", %d query and %d key "
                       "heads) is impossible: %s",
                       index, group->label, shape->heads, shape->kv_heads, fault);
    }
    replace_if_set(&shape->block_size, changes->block_size);
    replace_if_set(&shape->type, changes->cache_dtype);
    replace_if_set(&shape->split_tokens, changes->split_tokens);
    replace_if_set(&shape->heads_per_task, changes->heads_per_task);
    replace_if_set(&group->graph_capture, changes->graph_capture);
    shape->split_is_fixed = changes->split_tokens != 0;
    return FR_OK;
}

static void restrict_capture(graph *g, fr_graph_capture allowed) {
    if (allowed > g->graph_capture) {
        g->graph_capture = allowed;
    }
}

fr_status graph_assign_groups(graph *g, const hook_set *hooks, fr_dtype compute,
                              bool compute_is_named, fr_error *error) {
    g->graph_capture = g->whole_sequences ? FR_CAPTURE_NEVER : FR_CAPTURE_ALWAYS;
    size_t recurrent_groups = g->groups.count;
    for (size_t id = 1; id < g->nodes.count; id++) {
        node *n = &g->nodes.items[id];
        if (n->demand != DEMAND_NONE &&
            (n->kind == NODE_ATTENTION || n->kind == NODE_LATENT_ATTENTION)) {
            FR_TRY(add_layer(g, n, compute, error));
        } else if (n->demand != DEMAND_NONE && n->kind == NODE_CALL) {
            restrict_capture(g, n->call.layer->layer.graph_capture);
        }
    }
    for (size_t i = recurrent_groups;
         hooks->metadata.override_group && i < g->groups.count && !g->groups.items[i].of_drafter;
         i++) {
        FR_TRY(override_group(g, i, &hooks->metadata, compute_is_named && compute == FR_FLOAT32,
                              error));
        restrict_capture(g, g->groups.items[i].graph_capture);
    }
    return FR_OK;
}

size_t cache_group_token_bytes(const cache_group *group) {
    return (size_t)group->layer_count * (size_t)frk_vectors_per_head(&group->shape) *
           (size_t)group->shape.kv_heads * (size_t)group->shape.head_size *
           frk_type_size(group->shape.type);
}
