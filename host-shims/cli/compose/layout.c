#include "compose/layout.h"

#include "input.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>

const site_group site_groups[GROUP_COUNT] = {
    {"cross_stream", "cross_stream", CROSS, CROSS},
    {"o_proj", "self_attn.o_proj", ATTENDED, ATTENDED},
    {"qkv_proj", "self_attn.qkv_proj", QUERY, VALUE},
    {"shared_input_linear", "shared_mlp.input_linear", GATE, UP},
    {"shared_output_linear", "shared_mlp.output_linear", DOWN, DOWN},
};

typedef struct planner {
    layout *layout;
    const composition *from;
    const base_model *base;
    int64_t layer;
    char prefix[32]; /* of the names in this layer */
    fr_error *error;
} planner;

int64_t composed_vocabulary(const composition *self) {
    int64_t tokens = self->tokens.first_added + (int64_t)tree_length(self->tokens.added);
    return tokens > self->base.vocabulary ? tokens : self->base.vocabulary;
}

int32_t stacked_rank(const composition *self, bool cross) {
    int32_t most = 0;
    for (size_t i = 0; i < self->adapter_count; i++) {
        int32_t rank = cross ? self->adapters[i].ranks[CROSS] : self->adapters[i].rank;
        most = rank > most ? rank : most;
    }
    return most;
}

bool is_adapted(const composition *self, const site_group *group) {
    bool adapted = false;
    for (size_t i = 0; i < self->adapter_count; i++) {
        for (site each = group->first; each <= group->last; each++) {
            adapted = adapted || self->adapters[i].ranks[each];
        }
    }
    return adapted;
}

/* The pointer lasts until the next call. */
static planned *add(planner *job, const char *module, const char *suffix, tensor_writer *write,
                    shape of) {
    layout *self = job->layout;
    self->tensors = allocated(reallocarray(self->tensors, self->count + 1, sizeof *self->tensors));
    planned *tensor = &self->tensors[self->count++];
    *tensor = (planned){.type = job->base->type, .shape = of, .write = write, .layer = job->layer};
    (void)snprintf(tensor->name, sizeof tensor->name, "%s%s%s", job->prefix, module, suffix);
    return tensor;
}

static stored *find(const planner *job, const char *module, const char *suffix) {
    char name[MAX_TENSOR_NAME];
    (void)snprintf(name, sizeof name, "%s%s%s", job->prefix, module, suffix);
    return store_find(&job->base->weights, name);
}

/* Appends a tensor of the base to the parts of a planned one. */
static fr_status take(const planner *job, planned *whole, const char *module, const char *suffix,
                      shape expected) {
    stored *part = find(job, module, suffix);
    if (!part) {
        return FR_FAIL(job->error, FR_BAD_FILE, "%s%s%s is missing", job->prefix, module, suffix);
    }
    size_t index = !whole->parts[0] ? 0 : !whole->parts[1] ? 1 : 2;
    if (index && part->type != whole->type) {
        return FR_FAIL(job->error, FR_UNSUPPORTED, "%s and %s are stored as different types",
                       whole->parts[0]->name, part->name);
    }
    part->taken = true;
    whole->parts[index] = part;
    whole->type = part->type;
    return stored_expect(part, expected, job->error);
}

/* `older` is another name that the base may have for it. */
static fr_status keep(planner *job, const char *module, const char *name, const char *older,
                      shape of) {
    const char *source = older && find(job, module, older) ? older : name;
    return take(job, add(job, module, name, write_parts, of), module, source, of);
}

static fr_status plan_fused(planner *job, const site_group *group, bool bias) {
    const char *suffix = bias ? ".base_layer.bias" : ".base_layer.weight";
    const char *plain = strrchr(suffix, '.');
    int64_t inputs = bias ? 0 : job->base->sites[group->first].inputs;
    planned *whole = add(job, group->module, is_adapted(job->from, group) ? suffix : plain,
                         group->first == CROSS ? write_zeroes : write_parts, (shape){{0, inputs}});
    for (site each = group->first; each <= group->last; each++) {
        const projection *place = &job->base->sites[each];
        whole->shape.axes[0] += place->outputs;
        if (each != CROSS && !place->first_row) {
            FR_TRY(
                take(job, whole, place->module, plain, (shape){{place->module_outputs, inputs}}));
        }
    }
    return FR_OK;
}

static void plan_stack(planner *job, const site_group *group, site where, char matrix) {
    const projection *place = &job->base->sites[where];
    int64_t count = (int64_t)job->from->adapter_count;
    int64_t rank = stacked_rank(job->from, where == CROSS);
    char suffix[32];
    if (group->first == group->last) {
        (void)snprintf(suffix, sizeof suffix, ".lora_%c", matrix);
    } else {
        (void)snprintf(suffix, sizeof suffix, ".lora_%c_slices.%u", matrix, where - group->first);
    }
    shape of = matrix == 'A' ? (shape){{count, 1, rank, place->inputs}}
                             : (shape){{count, 1, place->outputs, rank}};
    add(job, group->module, suffix, matrix == 'A' ? write_stacked_a : write_stacked_b, of)->site =
        where;
}

static fr_status plan_group(planner *job, const site_group *group) {
    bool adapted = is_adapted(job->from, group);
    if (!job->base->sites[group->first].module || (group->first == CROSS && !adapted)) {
        return FR_OK;
    }
    FR_TRY(plan_fused(job, group, false));
    if (group->last <= ATTENDED && tree_bool(job->base->config, "attention_bias")) {
        FR_TRY(plan_fused(job, group, true));
    }
    for (site each = group->first; adapted && each <= group->last; each++) {
        plan_stack(job, group, each, 'A');
        plan_stack(job, group, each, 'B');
    }
    return FR_OK;
}

static fr_status plan_experts(planner *job) {
    static const char module[] = "block_sparse_moe.";
    int64_t count = job->base->experts;
    int64_t hidden = job->base->hidden;
    int64_t width = job->base->expert_width;
    FR_TRY(keep(job, module, "router.weight", "router.layer.weight", (shape){{count, hidden}}));
    FR_TRY(keep(job, module, "experts.gate_up_proj", "input_linear.weight",
                (shape){{count, 2 * width, hidden}}));
    return keep(job, module, "experts.down_proj", "output_linear.weight",
                (shape){{count, hidden, width}});
}

static fr_status plan_layer(planner *job) {
    shape gains = {{job->base->hidden}};
    (void)snprintf(job->prefix, sizeof job->prefix, "model.layers.%d.", (int)job->layer);
    FR_TRY(keep(job, "input_layernorm", ".weight", NULL, gains));
    FR_TRY(keep(job, "post_attention_layernorm", ".weight", NULL, gains));
    for (size_t i = 0; i < GROUP_COUNT; i++) {
        FR_TRY(plan_group(job, &site_groups[i]));
    }
    return job->base->experts ? plan_experts(job) : FR_OK;
}

static fr_status plan_token_rows(planner *job, const char *module) {
    shape grown = {{composed_vocabulary(job->from), job->base->hidden}};
    return take(job, add(job, module, ".weight", write_token_rows, grown), module, ".weight",
                (shape){{job->base->vocabulary, job->base->hidden}});
}

/* Some checkpoints store a tied head too. */
static fr_status drop_tied_head(const planner *job, const stored *embedding) {
    stored *head = find(job, "lm_head", ".weight");
    bool same = !head || (head->type == embedding->type && head->size == embedding->size);
    char blocks[2][1 << 15];
    for (uint64_t at = 0; head && same && at < head->size; at += sizeof blocks[0]) {
        size_t size = head->size - at < sizeof blocks[0] ? head->size - at : sizeof blocks[0];
        FR_TRY(stored_read(head, at, size, blocks[0], job->error));
        FR_TRY(stored_read(embedding, at, size, blocks[1], job->error));
        same = memcmp(blocks[0], blocks[1], size) == 0;
        head->taken = true;
    }
    return same ? FR_OK
                : FR_FAIL(job->error, FR_BAD_FILE,
                          "tie_word_embeddings is set, but lm_head.weight is not the embedding");
}

static fr_status plan_all(planner *job) {
    /* The widest elements come first, so that all are aligned. */
    add(job, "model.switch.", "control_to_substitute_lut", write_substitutes,
        (shape){{composed_vocabulary(job->from)}})
        ->type = I64;
    add(job, "model.switch.", "codebook", write_codebook, (shape){{CODE_COUNT, CODE_SIZE}})->type =
        F32;
    FR_TRY(plan_token_rows(job, "model.embed_tokens"));
    FR_TRY(tree_bool(job->base->config, "tie_word_embeddings")
               ? drop_tied_head(job, find(job, "model.embed_tokens", ".weight"))
               : plan_token_rows(job, "lm_head"));
    FR_TRY(keep(job, "model.norm", ".weight", NULL, (shape){{job->base->hidden}}));
    for (; job->layer < job->base->layers; job->layer++) {
        FR_TRY(plan_layer(job));
    }
    for (size_t i = 0; i < job->base->weights.count; i++) {
        if (!job->base->weights.tensors[i].taken) {
            return FR_FAIL(job->error, FR_UNSUPPORTED, "%s has no place in Granite Switch",
                           job->base->weights.tensors[i].name);
        }
    }
    return FR_OK;
}

fr_status layout_plan(layout *self, const composition *from, fr_error *error) {
    planner job = {.layout = self, .from = from, .base = &from->base, .error = error};
    return located(plan_all(&job), from->base.folder, error);
}
