/* BERT and the encoders that differ from it only in details: DistilBERT, RoBERTa, XLM-R and MPNet.
 * They end at their hidden states, whatever head the checkpoint was trained with. */
#include <ferrule/ext/taps.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/plugin.h>
#include <stdbool.h>
#include <stdlib.h>

typedef struct config_keys {
    const char *hidden, *layers, *heads, *mlp_width, *activation;
} config_keys;

typedef struct module_names {
    const char *layers;
    const char *query, *key, *value, *output, *attention_norm;
    const char *up, *down, *mlp_norm;
} module_names;

typedef enum position_rule {
    FROM_ZERO,
    AFTER_PAD_TOKEN,
    AFTER_ONE, /* whatever the config says that the pad token is */
} position_rule;

typedef struct family {
    const char *model_type;
    const char *prefix; /* of the weights, in a checkpoint that has a head */
    const config_keys *keys;
    const module_names *names;
    position_rule positions;
    bool token_types;
    bool distance_bias;
    bool fixed_epsilon;
} family;

static const config_keys usual_keys = {"hidden_size", "num_hidden_layers", "num_attention_heads",
                                       "intermediate_size", "hidden_act"};
static const config_keys distilled_keys = {"dim", "n_layers", "n_heads", "hidden_dim",
                                           "activation"};

static const module_names usual_names = {
    .layers = "encoder.layer",
    .query = "attention.self.query",
    .key = "attention.self.key",
    .value = "attention.self.value",
    .output = "attention.output.dense",
    .attention_norm = "attention.output.LayerNorm",
    .up = "intermediate.dense",
    .down = "output.dense",
    .mlp_norm = "output.LayerNorm",
};
static const module_names distilled_names = {
    .layers = "transformer.layer",
    .query = "attention.q_lin",
    .key = "attention.k_lin",
    .value = "attention.v_lin",
    .output = "attention.out_lin",
    .attention_norm = "sa_layer_norm",
    .up = "ffn.lin1",
    .down = "ffn.lin2",
    .mlp_norm = "output_layer_norm",
};
static const module_names mpnet_names = {
    .layers = "encoder.layer",
    .query = "attention.attn.q",
    .key = "attention.attn.k",
    .value = "attention.attn.v",
    .output = "attention.attn.o",
    .attention_norm = "attention.LayerNorm",
    .up = "intermediate.dense",
    .down = "output.dense",
    .mlp_norm = "output.LayerNorm",
};

static const family families[] = {
    {"bert", "bert.", &usual_keys, &usual_names, FROM_ZERO, .token_types = true},
    {"distilbert", "distilbert.", &distilled_keys, &distilled_names, FROM_ZERO,
     .fixed_epsilon = true},
    {"roberta", "roberta.", &usual_keys, &usual_names, AFTER_PAD_TOKEN, .token_types = true},
    {"xlm-roberta", "roberta.", &usual_keys, &usual_names, AFTER_PAD_TOKEN, .token_types = true},
    {"mpnet", "mpnet.", &usual_keys, &mpnet_names, AFTER_ONE, .distance_bias = true},
};

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

typedef struct settings {
    const family *family;
    int32_t vocabulary;
    int32_t hidden;
    int32_t mlp_width;
    fr_unary_function activation;
    float epsilon;
    fr_bidirectional_desc attention;
} settings;

static void name_weights(fr_graph *g, const family *f) {
    static const char *const unused[] = {
        "pooler.*",
        "cls.*",
        "lm_head.*",
        "vocab_*",
        "embeddings.position_ids",
        "embeddings.token_type_ids",
    };
    fr_stored_prefix(g, "", f->prefix);
    for (size_t i = 0; i < COUNT_OF(unused); i++) {
        fr_ignore(g, unused[i]);
    }
}

/* MPNet's, which no config changes. Each side has a bucket for each distance below 8, and then one
 * for each half of a doubling. */
static fr_value distance_buckets(fr_graph *g) {
    enum { EXACT = 8, PER_SIDE = 16, REACH = 128 };
    float buckets[2 * REACH + 1];
    for (int32_t distance = -REACH; distance <= REACH; distance++) {
        int32_t bucket = abs(distance) < EXACT ? abs(distance) : EXACT;
        while (bucket >= EXACT && bucket + 1 < PER_SIDE &&
               distance * distance >= EXACT * EXACT << (bucket + 1 - EXACT)) {
            bucket++;
        }
        buckets[REACH + distance] = (float)(distance > 0 ? PER_SIDE + bucket : bucket);
    }
    return fr_constant(g, buckets, COUNT_OF(buckets));
}

static settings read_settings(fr_graph *g, const family *f) {
    settings s = {
        .family = f,
        .vocabulary = fr_config_size(g, "vocab_size"),
        .hidden = fr_config_size(g, f->keys->hidden),
        .mlp_width = fr_config_size(g, f->keys->mlp_width),
        .activation = fr_kit_read_activation(g, f->keys->activation, "gelu"),
        .epsilon = f->fixed_epsilon ? 1e-12F : (float)fr_config_real_or(g, "layer_norm_eps", 1e-12),
    };
    int32_t heads = fr_config_size(g, f->keys->heads);
    s.attention.head_size = s.hidden / heads;
    if (s.hidden % heads != 0) {
        fr_refuse(g, FR_BAD_FILE, "config.json: %s is not a multiple of %s", f->keys->hidden,
                  f->keys->heads);
    }
    const char *positions = fr_config_string_or(g, "position_embedding_type", "absolute");
    if (strcmp(positions, "absolute") != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: position_embedding_type \"%s\" is not supported",
                  positions);
    }
    if (fr_config_bool_or(g, "is_decoder", false) || fr_config_bool_or(g, "is_causal", false)) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "config.json: is_decoder or is_causal is true, which is not supported");
    }
    if (f->distance_bias) {
        const char *key = "relative_attention_num_buckets";
        int64_t buckets = fr_config_has(g, key) ? fr_config_integer(g, key, 32, INT32_MAX) : 32;
        s.attention.bias = fr_matrix(g, "encoder.relative_attention_bias.weight", buckets, heads);
        s.attention.buckets = distance_buckets(g);
    }
    return s;
}

/* Checkpoints that came from TensorFlow name the two vectors gamma and beta. */
static fr_value layer_norm(fr_graph *g, const settings *s, fr_value x, const char *name) {
    fr_enter(g, "%s", name);
    bool is_old = fr_has_weight(g, "gamma");
    fr_value gain = fr_vector(g, is_old ? "gamma" : "weight", s->hidden);
    fr_value bias = fr_vector(g, is_old ? "beta" : "bias", s->hidden);
    fr_alias(g, gain, is_old ? "weight" : "gamma");
    fr_alias(g, bias, is_old ? "bias" : "beta");
    fr_value y = fr_norm(
        g, x, (fr_norm_desc){.epsilon = s->epsilon, .centred = true, .gain = gain, .bias = bias});
    fr_leave(g);
    return y;
}

static fr_value embed_positions(fr_graph *g, const settings *s) {
    int32_t rows = fr_config_size_or(g, "max_position_embeddings", 512);
    fr_value table = fr_matrix(g, "position_embeddings.weight", rows, s->hidden);
    if (s->family->positions == FROM_ZERO) {
        fr_set_context(g, rows);
        return fr_embed(g, table, FR_BY_POSITION);
    }
    int32_t padding = 1;
    if (s->family->positions == AFTER_PAD_TOKEN && fr_config_has(g, "pad_token_id")) {
        padding = (int32_t)fr_config_integer(g, "pad_token_id", 0, rows - 1);
    }
    fr_set_context(g, rows - padding - 1);
    return fr_embed_by_count(g, table, padding);
}

static fr_value embeddings(fr_graph *g, const settings *s) {
    fr_enter(g, "embeddings");
    fr_value words = fr_matrix(g, "word_embeddings.weight", s->vocabulary, s->hidden);
    fr_value x = fr_embed(g, words, FR_BY_TOKEN);
    if (s->family->token_types) {
        int32_t types = fr_config_size_or(g, "type_vocab_size", 2);
        fr_value table = fr_matrix(g, "token_type_embeddings.weight", types, s->hidden);
        x = fr_add(g, x, fr_row(g, table, 0));
    }
    x = layer_norm(g, s, fr_add(g, x, embed_positions(g, s)), "LayerNorm");
    fr_leave(g);
    return x;
}

static fr_value layer(fr_graph *g, const settings *s, fr_value x) {
    const module_names *names = s->family->names;
    fr_value q = fr_linear(g, x, names->query, s->hidden, true);
    fr_value k = fr_linear(g, x, names->key, s->hidden, true);
    fr_value v = fr_linear(g, x, names->value, s->hidden, true);
    fr_value h = fr_bidirectional_attention(g, q, k, v, s->attention);
    h = fr_linear(g, h, names->output, s->hidden, true);
    x = layer_norm(g, s, fr_add(g, x, h), names->attention_norm);
    h = fr_unary(g, s->activation, fr_linear(g, x, names->up, s->mlp_width, true), 0);
    h = fr_linear(g, h, names->down, s->hidden, true);
    return layer_norm(g, s, fr_add(g, x, h), names->mlp_norm);
}

static void name_hidden_states(fr_graph *g, fr_value x, int32_t layers_before) {
    char name[32];
    (void)snprintf(name, sizeof name, "hidden_states.%d", layers_before);
    fr_name(g, x, name);
}

static void build(fr_graph *g, const void *data) {
    const family *f = data;
    name_weights(g, f);
    settings s = read_settings(g, f);
    int32_t layers = fr_config_size(g, f->keys->layers);
    fr_value x = embeddings(g, &s);
    for (int32_t i = 0; i < layers && fr_ok(g); i++) {
        name_hidden_states(g, x, i);
        fr_enter(g, "%s.%d", f->names->layers, i);
        x = layer(g, &s, x);
        fr_leave(g);
    }
    name_hidden_states(g, x, layers);
    fr_set_hidden(g, x, s.vocabulary);
}

static fr_value layer_input(fr_graph *g, int32_t index) {
    return fr_find(g, "hidden_states.%d", index);
}

static void register_all(fr_registry *registry) {
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        fr_add_architecture(registry, (fr_architecture){.model_type = families[i].model_type,
                                                        .build = build,
                                                        .data = &families[i]});
    }
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), .layer_input = layer_input};
    fr_add_hook(registry, NULL, FR_TAPS_HOOK, &taps, FR_OPTIONAL);
}

FR_PLUGIN("bert", FERRULE_VERSION, register_all)
