/* Eagle3: a Llama-like layer that drafts from a model's hidden states. It reads checkpoints in the
 * speculators layout, and in that of EAGLE and SpecForge. */
#include <ferrule/ext/drafter.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>
#include <ferrule/plugin.h>
#include <stdbool.h>

#define NESTED_TAPS "eagle_config.eagle_aux_hidden_state_layer_ids"
#define TAPS "eagle_aux_hidden_state_layer_ids"

enum { MAX_TAPS = 16, MAX_LAYERS = 64, DEFAULT_DRAFTS = 3, SPECULATORS_VOCABULARY = 32000 };

typedef struct head {
    bool is_speculators;
    bool norm_before_residual;
    bool norm_before_fc;
    bool fc_norm;
    bool norm_output;
    int32_t taps[MAX_TAPS]; /* layers whose input is read */
    int32_t tap_count;      /* 0 reads what the model's own head does, with no fc */
    int32_t target_width;   /* 0 if it is the head's own */
    int32_t vocabulary;     /* likewise, if it is the model's */
    int32_t hidden;
    float epsilon;
} head;

static bool config_says(fr_graph *g, const char *key, const char *text) {
    return fr_config_kind_of(g, key) == FR_CONFIG_STRING && strstr(fr_config_string(g, key), text);
}

static int32_t recognises(fr_graph *g) {
    if (fr_config_has(g, "speculators_model_type")) {
        return fr_config_kind_of(g, "speculators_model_type") == FR_CONFIG_STRING &&
               strcmp(fr_config_string(g, "speculators_model_type"), "eagle3") == 0;
    }
    return fr_config_has(g, "draft_vocab_size") || config_says(g, "architectures.0", "Eagle3");
}

/* Some layouts have the flags in eagle_config. */
static bool read_flag(fr_graph *g, const char *name, bool fallback) {
    char nested[64];
    (void)snprintf(nested, sizeof nested, "eagle_config.%s", name);
    return fr_config_bool_or(g, name, fr_config_bool_or(g, nested, fallback));
}

/* Ids at the top level name the layer that a state enters. Nested ones name the layer that it
 * leaves, unless one is past the last layer, which shows that they too are of the first kind. */
static void read_taps(fr_graph *g, int32_t layers, head *h) {
    const char *key = fr_config_has(g, TAPS) ? TAPS : NESTED_TAPS;
    if (!fr_config_has(g, key)) {
        const int32_t usual[] = {2, layers / 2, layers - 3};
        memcpy(h->taps, usual, sizeof usual);
        h->tap_count = 3;
        return;
    }
    int32_t count = fr_config_length(g, key);
    if (count < 1 || count > MAX_TAPS) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: %s must list 1 to %d taps", key, MAX_TAPS);
        return;
    }
    bool are_outputs = !fr_config_has(g, TAPS);
    for (; h->tap_count < count; h->tap_count++) {
        char entry[96];
        (void)snprintf(entry, sizeof entry, "%s.%d", key, h->tap_count);
        h->taps[h->tap_count] = (int32_t)fr_config_integer(g, entry, 0, INT32_MAX - 1);
        are_outputs &= h->taps[h->tap_count] < layers;
    }
    for (int32_t i = 0; i < count; i++) {
        h->taps[i] += are_outputs;
    }
}

/* Leaves the config at the section that describes the layer. */
static head read_head(fr_graph *g, const fr_draft_target *target) {
    head h = {
        .is_speculators = fr_config_has(g, "speculators_model_type"),
        .norm_before_residual = read_flag(g, "norm_before_residual", false),
        .norm_before_fc = read_flag(g, "norm_before_fc", false),
        .fc_norm = read_flag(g, "fc_norm", false),
        .norm_output = read_flag(g, "norm_output", false),
        .target_width = fr_config_size_or(g, "target_hidden_size", 0),
    };
    h.vocabulary = fr_config_size_or(
        g, "draft_vocab_size", h.is_speculators ? SPECULATORS_VOCABULARY : target->vocabulary);
    if (h.norm_before_fc && h.fc_norm) {
        fr_refuse(g, FR_BAD_FILE, "config.json: norm_before_fc and fc_norm exclude each other");
    }
    if (read_flag(g, "use_aux_hidden_state", true)) {
        read_taps(g, target->layer_count, &h);
    }
    fr_config_section(g, h.is_speculators ? "transformer_layer_config" : NULL);
    h.hidden = fr_config_size(g, "hidden_size");
    h.epsilon = (float)fr_config_real_or(g, "rms_norm_eps", 1e-6);
    return h;
}

static void check_fit(fr_graph *g, const fr_draft_target *target, const head *h) {
    if (!target->layer_inputs) {
        fr_refuse(g, FR_UNSUPPORTED, "the model's plugin does not offer hidden-state taps");
        return;
    }
    int32_t width = h->target_width ? h->target_width : h->hidden;
    int32_t vocabulary = fr_config_size_or(g, "vocab_size", target->vocabulary);
    if (width != fr_width(g, target->layer_inputs[0])) {
        fr_refuse(g, FR_INVALID_ARGUMENT,
                  "the head is for a model of width %d, but this one's is %d", width,
                  fr_width(g, target->layer_inputs[0]));
    }
    if (vocabulary != target->vocabulary || h->vocabulary > vocabulary) {
        fr_refuse(
            g, FR_INVALID_ARGUMENT, "the head is for a vocabulary of %d, but this model's is %d",
            vocabulary != target->vocabulary ? vocabulary : h->vocabulary, target->vocabulary);
    }
    for (int32_t i = 0; i < h->tap_count; i++) {
        if (h->taps[i] < 0 || h->taps[i] > target->layer_count) {
            fr_refuse(g, FR_INVALID_ARGUMENT,
                      "the head taps the input of layer %d, but this model has %d layers",
                      h->taps[i], target->layer_count);
        }
    }
}

static fr_value fuse_taps(fr_graph *g, const fr_draft_target *target, const head *h) {
    if (h->tap_count == 0) {
        return target->head_input;
    }
    fr_value joined = {0};
    for (int32_t i = 0; i < h->tap_count; i++) {
        fr_value tap = target->layer_inputs[h->taps[i]];
        if (h->fc_norm) {
            char name[32];
            (void)snprintf(name, sizeof name, "fc_norm.%d", i);
            tap = fr_rms_norm(g, tap, name, fr_width(g, tap), h->epsilon);
        }
        joined = i == 0 ? tap : fr_concat(g, joined, tap);
    }
    if (h->norm_before_fc) {
        joined = fr_rms_norm(g, joined, "input_norm", fr_width(g, joined), h->epsilon);
    }
    return fr_linear(g, joined, "fc", h->hidden, false);
}

static fr_kit_attention read_attention(fr_graph *g, const head *h) {
    const char *type = fr_config_string_or(g, "model_type", h->is_speculators ? "qwen3" : "llama");
    bool is_qwen3 = strcmp(type, "qwen3") == 0;
    if (!is_qwen3 && strcmp(type, "llama") != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: a layer of type %s is not supported", type);
    }
    int32_t heads = fr_config_size(g, "num_attention_heads");
    int32_t head_size = fr_config_size_or(g, "head_dim", is_qwen3 ? 128 : h->hidden / heads);
    bool biased = fr_config_bool_or(g, "attention_bias", false);
    fr_kit_rope_source rope = {NULL, "default", fr_config_real_or(g, "rope_theta", 1e4), 1,
                               fr_config_size_or(g, "max_position_embeddings", 2048)};
    return (fr_kit_attention){
        .desc = {.head_size = head_size},
        .rope = fr_kit_read_rope_from(g, head_size, rope).desc,
        .heads = heads,
        .kv_heads = fr_config_size_or(g, "num_key_value_heads", heads),
        .input_bias = biased,
        .output_bias = biased,
        .head_norms = is_qwen3,
        .epsilon = h->epsilon,
        .output_width = h->hidden,
    };
}

/* Published configs often have the target's number of layers, so the tensors decide, if any are. */
static int32_t count_layers(fr_graph *g, const head *h) {
    if (!fr_has_weight(g, "norm.weight")) {
        return h->is_speculators ? (int32_t)fr_config_integer(g, "num_hidden_layers", 1, MAX_LAYERS)
                                 : 1;
    }
    char name[64];
    int32_t count = 0;
    do {
        (void)snprintf(name, sizeof name, "layers.%d.input_layernorm.weight", ++count);
    } while (fr_has_weight(g, name));
    return count;
}

static int32_t layer_window(fr_graph *g, const head *h, int32_t layer) {
    char key[32];
    (void)snprintf(key, sizeof key, "layer_types.%d", layer);
    /* The other layout's layer_types is often the target's, copied. */
    bool may_slide = h->is_speculators || fr_config_bool_or(g, "use_sliding_window", false);
    bool slides = may_slide && config_says(g, key, "sliding_attention");
    return slides ? fr_config_size_or(g, "sliding_window", 0) : 0;
}

/* The head's own matrix of this name, or else the model's if that has the right shape. */
static fr_value own_or_shared(fr_graph *g, const char *name, int32_t rows, const head *h,
                              fr_value shared) {
    bool shares = !fr_has_weight(g, name) && shared.id && fr_width(g, shared) == h->hidden;
    return shares ? shared : fr_matrix(g, name, rows, h->hidden);
}

static fr_value run_layers(fr_graph *g, const head *h, fr_value embedded, fr_value x) {
    fr_kit_attention attention = read_attention(g, h);
    fr_kit_mlp mlp = {.width = fr_config_size(g, "intermediate_size"),
                      .activation = fr_kit_read_activation(g, "hidden_act", "silu"),
                      .bias = !attention.head_norms && fr_config_bool_or(g, "mlp_bias", false)};
    bool is_midlayer = !h->is_speculators && !fr_has_weight(g, "layers.0.hidden_norm.weight");
    int32_t layers = count_layers(g, h);
    for (int32_t i = 0; i < layers && fr_ok(g); i++) {
        if (i == 0 && is_midlayer) {
            fr_enter(g, "midlayer");
        } else {
            fr_enter(g, "layers.%d", i);
        }
        fr_value input =
            fr_rms_norm(g, i == 0 ? embedded : x, "input_layernorm", h->hidden, h->epsilon);
        if (i == 0) {
            fr_value state = fr_rms_norm(g, x, "hidden_norm", h->hidden, h->epsilon);
            input = fr_concat(g, input, state);
            x = h->norm_before_residual ? state : x;
        }
        attention.desc.window = layer_window(g, h, i);
        x = fr_add(g, x, fr_kit_self_attention(g, input, "self_attn", &attention));
        input = fr_rms_norm(g, x, "post_attention_layernorm", h->hidden, h->epsilon);
        x = fr_add(g, x, fr_kit_gated_mlp(g, input, "mlp", &mlp));
        fr_leave(g);
    }
    return x;
}

static void summarise(const head *h, char *text, size_t size) {
    int used = snprintf(
        text, size, h->tap_count ? "reads the inputs of layers" : "reads the final hidden state");
    for (int32_t i = 0; i < h->tap_count; i++) {
        used += snprintf(text + used, size - (size_t)used, "%s %d", i ? "," : "", h->taps[i]);
    }
}

static void build(fr_graph *g, const fr_draft_target *target, fr_drafter *drafter) {
    const char *drafts = "speculators_config.proposal_methods.0.speculative_tokens";
    drafter->drafts = fr_config_integer_or(g, drafts, 1, 16, DEFAULT_DRAFTS);
    head h = read_head(g, target);
    check_fit(g, target, &h);
    if (!fr_ok(g)) {
        return;
    }
    summarise(&h, drafter->summary, sizeof drafter->summary);

    fr_value state = target->begin(g, fuse_taps(g, target, &h));
    fr_value table =
        own_or_shared(g, "embed_tokens.weight", target->vocabulary, &h, target->embedding);
    fr_value x = run_layers(g, &h, fr_embed(g, table, FR_BY_TOKEN), state);
    fr_value normed = fr_rms_norm(g, x, "norm", h.hidden, h.epsilon);

    bool is_reduced = h.vocabulary < target->vocabulary;
    fr_value matrix = own_or_shared(g, "lm_head.weight", h.vocabulary, &h,
                                    is_reduced ? (fr_value){0} : target->head);
    drafter->logits = fr_matmul(g, normed, matrix, (fr_value){0});
    drafter->next_state = h.norm_output ? normed : x;
    if (is_reduced) {
        drafter->token_offsets = fr_vector(g, "d2t", h.vocabulary);
    }
    /* Only training uses these. */
    fr_ignore(g, "*.[dt]2[dt]");
    fr_ignore(g, "*.verifier_*");
}

static void register_all(fr_registry *registry) {
    static const fr_drafter_hook hook = {FR_SIZED(fr_drafter_hook), 0, "eagle3", recognises, build};
    fr_add_hook(registry, NULL, FR_DRAFTER_HOOK, &hook, FR_REQUIRED);
}

FR_PLUGIN("eagle3", FERRULE_VERSION, register_all)
