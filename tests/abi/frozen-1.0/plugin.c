/* A plugin as one was written for ABI 1.0. It passes every struct and attaches every hook. */
#include <ferrule/ext/drafter.h>
#include <ferrule/ext/dtypes.h>
#include <ferrule/ext/gguf.h>
#include <ferrule/ext/metadata.h>
#include <ferrule/ext/pooling.h>
#include <ferrule/ext/prompt.h>
#include <ferrule/ext/routing.h>
#include <ferrule/ext/taps.h>
#include <ferrule/ext/transform.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/error.h>
#include <ferrule/plugin.h>
#include <string.h>

enum { VOCABULARY = 30, WIDTH = 32, HEAD = 16, RANK = 2, SWITCH_TOKEN = 7, CONTEXT = 32 };

static fr_value frequencies(fr_graph *g) {
    return fr_constant(g, (const float[]){1.0F, 0.4F, 0.1F, 0.02F}, 4);
}

static fr_value attend(fr_graph *g, fr_value x) {
    fr_rope_desc rope = {
        .head_size = HEAD, .frequencies = frequencies(g), .interleaved = 1, .magnitude = 1.1F};
    fr_value queries = fr_rope(g, fr_linear(g, x, "q", WIDTH, 1), rope);
    fr_value keys = fr_rope(g, fr_transposed_linear(g, x, "k", HEAD, 0), rope);
    fr_value mixed = fr_attention(
        g, queries, keys, fr_linear(g, x, "v", HEAD, 0),
        (fr_attention_desc){
            .head_size = HEAD, .window = 5, .scale = 0.3F, .soft_cap = 2, .label = "near"});
    return fr_add(g, mixed, fr_shared_attention(g, x, mixed));
}

static fr_value attend_to_latents(fr_graph *g, fr_value x) {
    fr_latent_attention_desc desc = {.key_size = 8,
                                     .value_size = 16,
                                     .expansion = fr_matrix(g, "expansion", 48, 24),
                                     .gain = fr_vector(g, "latent_gain", 24),
                                     .epsilon = 0.01F,
                                     .scale = 0.5F,
                                     .frequencies = frequencies(g),
                                     .interleaved = 1,
                                     .magnitude = 0.9F};
    return fr_latent_attention(g, x, fr_linear(g, x, "compress", 32, 0), desc);
}

static fr_value recur(fr_graph *g, fr_value x) {
    fr_mamba2_desc desc = {.heads = 4,
                           .head_size = 8,
                           .state_size = 16,
                           .groups = 2,
                           .convolution = fr_matrix(g, "convolution", 96, 3),
                           .convolution_bias = fr_vector(g, "convolution_bias", 96),
                           .step_bias = fr_vector(g, "step_bias", 4),
                           .log_decay = fr_vector(g, "log_decay", 4),
                           .skip = fr_vector(g, "skip", 4),
                           .gain = fr_vector(g, "mamba_gain", WIDTH),
                           .norm_per_group = 1,
                           .epsilon = 0.01F,
                           .least_step = 0.5F,
                           .most_step = 0.9F};
    return fr_mamba2(g, fr_linear(g, x, "project", 132, 0), desc);
}

static fr_value ask_experts(fr_graph *g, fr_value x) {
    fr_route_desc route = {.chosen = 2,
                           .renormalise = 1,
                           .expert_scales = fr_vector(g, "expert_scales", 4),
                           .factor = 1.5F,
                           .sigmoid = 1,
                           .choice_bias = fr_vector(g, "choice_bias", 4),
                           .groups = 2,
                           .kept_groups = 1};
    fr_experts_desc experts = {.activation = FR_GELU,
                               .gate_up = fr_stack(g, "gate_up", 4, 16, WIDTH),
                               .down = fr_stack(g, "down", 4, WIDTH, 8)};
    return fr_experts(g, x, fr_route(g, fr_linear(g, x, "router", 4, 0), route), experts);
}

static const char *shape_average(fr_layer_shape *shape) {
    shape->output_width = shape->state_floats = shape->cpu_tasks = shape->input_widths[0];
    return shape->input_count == 1 ? NULL : "it takes one input";
}

/* A moving average, with a task for each element. */
static int32_t average(float *out, const float *in, int32_t width, int32_t task, float kept,
                       const fr_run *runs, int32_t run_count, float *const *targets,
                       int32_t offset) {
    for (const fr_run *run = runs; run < runs + run_count; run++) {
        float state = run->source ? run->source[offset + task] : 0;
        for (int32_t row = run->first_row; row < run->first_row + run->row_count; row++) {
            state = kept * state + (1 - kept) * in[row * width + task];
            out[row * width + task] = state;
            if (targets[row]) {
                targets[row][offset + task] = state;
            }
        }
    }
    return 0;
}

static void build_decoder(fr_graph *g, const void *data) {
    (void)data;
    fr_set_context(g, CONTEXT);
    fr_declare_adapter(g, "built in", SWITCH_TOKEN);
    fr_request_transform(g, "frozen");
    fr_value table = fr_matrix(g, "table", VOCABULARY, WIDTH);
    fr_value x = fr_name(g, fr_embed(g, table, FR_BY_TOKEN), "stream.0");
    x = fr_add(g, x, attend(g, fr_rms_norm(g, x, "first", WIDTH, 0.01F)));
    x = fr_add(g, x, attend_to_latents(g, x));
    x = fr_add(g, x, recur(g, x));
    x = fr_add(g, x, ask_experts(g, x));
    float kept = (float)fr_config_real(g, "kept");
    x = fr_add(g, x, fr_call_layer(g, "frozen.average", (fr_call){.inputs = {x}, .reals = {kept}}));
    fr_kit_mlp mlp = {.width = 8, .activation = fr_kit_read_activation(g, "hidden_act", "silu")};
    x = fr_name(g, fr_add(g, x, fr_kit_gated_mlp(g, x, "mlp", &mlp)), "stream.1");
    x = fr_concat(g, fr_slice(g, x, 4, 28), fr_reduce(g, FR_REDUCE_MAX, x, 4));
    x = fr_norm(g, x,
                (fr_norm_desc){.size = HEAD,
                               .epsilon = 0.01F,
                               .centred = 1,
                               .gain = fr_vector(g, "last_gain", WIDTH),
                               .bias = fr_vector(g, "last_bias", WIDTH),
                               .gain_offset = 1,
                               .gain_factor = 2});
    fr_set_logits(g, fr_matmul(g, x, table, (fr_value){0}));
}

static void build_encoder(fr_graph *g, const void *data) {
    (void)data;
    fr_set_context(g, fr_config_size(g, "context"));
    fr_value table = fr_matrix(g, "table", VOCABULARY, WIDTH);
    fr_value x = fr_add(g, fr_embed(g, table, FR_BY_TOKEN), fr_embed_by_count(g, table, 1));
    x = fr_add(g, x, fr_row(g, table, 3));
    fr_bidirectional_desc desc = {.head_size = HEAD,
                                  .window = 3,
                                  .scale = 0.7F,
                                  .soft_cap = 2,
                                  .bias = fr_matrix(g, "bias", 3, 2),
                                  .buckets = fr_constant(g, (const float[]){2, 0, 1}, 3)};
    fr_set_hidden(g, fr_bidirectional_attention(g, x, x, x, desc), VOCABULARY);
}

static fr_value layer_input(fr_graph *g, int32_t layer) { return fr_find(g, "stream.%d", layer); }

static int32_t allows(fr_graph *g, fr_dtype dtype) { return fr_ok(g) && dtype == FR_FLOAT32; }

static void override_group(fr_graph *g, const fr_group_info *group, fr_group_override *changes) {
    if (fr_ok(g) && strcmp(group->label, "near") == 0) {
        changes->block_size = group->head_size;
        changes->heads_per_task = group->kv_heads;
    }
}

static fr_routed_token route_token(const void *data, uint64_t carry, int32_t token) {
    (void)data;
    uint64_t switched = carry || token == SWITCH_TOKEN;
    return (fr_routed_token){switched, token == SWITCH_TOKEN ? 0 : token, (int32_t)switched, token};
}

static void create_router(fr_graph *g, fr_token_router *router) {
    (void)g;
    router->route = route_token;
}

static void attach_delta(fr_graph *g, const fr_transform_target *target) {
    for (int32_t i = 0; i < target->product_count; i++) {
        const fr_product *product = &target->products[i];
        if (strcmp(product->name, "v") == 0) {
            fr_value down = fr_matrix(g, "delta_down", RANK, product->inputs);
            fr_value up = fr_matrix(g, "delta_up", product->outputs, RANK);
            target->attach(g, &(fr_delta){FR_SIZED(fr_delta), product->site, 1, down, up, RANK, 3});
        }
    }
}

static int32_t propose(const void *data, const int32_t *history, int32_t length, int32_t wanted,
                       int32_t *drafts) {
    (void)data;
    for (int32_t i = 0; i < wanted; i++) {
        drafts[i] = history[length - 1 - i % length];
    }
    return wanted;
}

static void build_drafter(fr_graph *g, const fr_draft_target *target, fr_drafter *drafter) {
    (void)g;
    drafter->drafts = target->layer_count + 1;
    drafter->propose = propose;
}

/* The transcript of the first clip takes the place of the whole prompt. */
static fr_status rewrite(const void *data, fr_rewrite *job, fr_error *error) {
    (void)data;
    const char *text = NULL;
    uint64_t size = 0;
    const int32_t *ids = NULL;
    int32_t count = 0;
    FR_TRY(job->transcribe(job, job->clips[0], &text, &size, error));
    FR_TRY(job->encode(job, text, size, &ids, &count, error));
    return job->append(job, ids, count, error);
}

static void create_rewriter(fr_graph *g, fr_prompt_rewriter *rewriter) {
    (void)g;
    rewriter->max_clips = 1;
    rewriter->marker = "<clip>";
    rewriter->rewrite = rewrite;
}

static void build_pooler(fr_graph *g, const fr_pooling_target *target, fr_pooler *pooler) {
    target->add_prompt(g, "opening", "ab", 0);
    pooler->embedding = target->pool(g, FR_POOL_WEIGHTED_MEAN, target->hidden);
    pooler->skips_prompt = 1;
    pooler->lowercases = 1;
}

static void complete_config(fr_graph *file, const fr_gguf_config *config) {
    config->set_bool(config, "has_bias", fr_has_weight(file, "stored_bias"));
}

static void add_model_hooks(fr_registry *registry) {
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), 0, layer_input};
    static const fr_dtypes_hook dtypes = {FR_SIZED(fr_dtypes_hook), 0, allows};
    static const fr_metadata_hook metadata = {FR_SIZED(fr_metadata_hook), 0, override_group};
    static const fr_routing_hook routing = {FR_SIZED(fr_routing_hook), 0, create_router};
    static const fr_prompt_hook prompt = {FR_SIZED(fr_prompt_hook), 0, create_rewriter};
    fr_add_hook(registry, NULL, FR_DTYPES_HOOK, &dtypes, FR_REQUIRED);
    fr_add_hook(registry, "frozen", FR_TAPS_HOOK, &taps, FR_OPTIONAL);
    fr_add_hook(registry, "frozen", FR_METADATA_HOOK, &metadata, FR_REQUIRED);
    fr_add_hook(registry, "frozen", FR_ROUTING_HOOK, &routing, FR_REQUIRED);
    fr_add_hook(registry, "frozen", FR_PROMPT_HOOK, &prompt, FR_REQUIRED);
}

static void add_shared_hooks(fr_registry *registry) {
    static const fr_transform_hook transform = {
        FR_SIZED(fr_transform_hook), 0, "frozen", attach_delta, attach_delta, "frozen_adapter.json",
        "model.safetensors"};
    static const fr_drafter_hook drafter = {FR_SIZED(fr_drafter_hook), 0, "frozen", NULL,
                                            build_drafter};
    static const fr_pooling_hook pooling = {FR_SIZED(fr_pooling_hook), 0,    "frozen",
                                            "frozen_pooler.json",      NULL, build_pooler};
    fr_add_hook(registry, NULL, FR_TRANSFORM_HOOK, &transform, FR_REQUIRED);
    fr_add_hook(registry, NULL, FR_DRAFTER_HOOK, &drafter, FR_REQUIRED);
    fr_add_hook(registry, NULL, FR_POOLING_HOOK, &pooling, FR_REQUIRED);
}

static void add_gguf_hooks(fr_registry *registry) {
    static const fr_gguf_key keys[] = {{"context_length", "context", FR_GGUF_REQUIRED_KEY}, {0}};
    static const fr_gguf_tensor tensors[] = {
        {"stored_table", "table"}, {"stored_bias", "bias"}, {0}};
    static const fr_gguf_hook family = {FR_SIZED(fr_gguf_hook),
                                        .architecture = "frozen",
                                        .config = "{\"model_type\": \"frozen_encoder\"}",
                                        .keys = keys,
                                        .tensors = tensors,
                                        .complete = complete_config};
    static const fr_gguf_tokenizer_hook tokenizer = {FR_SIZED(fr_gguf_tokenizer_hook),
                                                     FR_GGUF_START_ALWAYS, "frozen",
                                                     .steps = "{\"model\": {\"type\": \"BPE\"}}"};
    fr_add_hook(registry, NULL, FR_GGUF_HOOK, &family, FR_OPTIONAL);
    fr_add_hook(registry, NULL, FR_GGUF_TOKENIZER_HOOK, &tokenizer, FR_OPTIONAL);
}

static void register_all(fr_registry *registry) {
    static const int32_t signature[] = {FR_ARG_OUTPUT,    FR_ARG_INPUT(0), FR_ARG_OUTPUT_WIDTH,
                                        FR_ARG_TASK,      FR_ARG_REAL(0),  FR_ARG_RUNS,
                                        FR_ARG_RUN_COUNT, FR_ARG_TARGETS,  FR_ARG_STATE_OFFSET};
    fr_add_layer(registry, (fr_layer){.name = "frozen.average",
                                      .shape = shape_average,
                                      .signature = signature,
                                      .signature_length = sizeof signature / sizeof *signature,
                                      .cpu = (fr_layer_function)average});
    fr_add_architecture(registry,
                        (fr_architecture){.model_type = "frozen", .build = build_decoder});
    fr_add_architecture(registry,
                        (fr_architecture){.model_type = "frozen_encoder", .build = build_encoder});
    add_model_hooks(registry);
    add_shared_hooks(registry);
    add_gguf_hooks(registry);
}

FR_PLUGIN("frozen", "1.0", register_all)
