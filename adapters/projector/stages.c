/* The modules that follow the Transformer. */
#include "pipeline.h"

#include <math.h>

#define SENTENCE "sentence_embedding"

/* In the order in which an old config's modes are joined. */
static const struct {
    const char *name;
    const char *old_key;
    fr_pool_function function;
} modes[] = {
    {"cls", "pooling_mode_cls_token", FR_POOL_FIRST},
    {"max", "pooling_mode_max_tokens", FR_POOL_MAX},
    {"mean", "pooling_mode_mean_tokens", FR_POOL_MEAN},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", FR_POOL_ROOT_MEAN},
    {"weightedmean", "pooling_mode_weightedmean_tokens", FR_POOL_WEIGHTED_MEAN},
    {"lasttoken", "pooling_mode_lasttoken", FR_POOL_LAST},
};

static const struct {
    const char *class_path;
    fr_unary_function function;
} activations[] = {
    {"torch.nn.modules.activation.Tanh", FR_TANH},
    {"torch.nn.modules.linear.Identity", FR_IDENTITY},
    {"torch.nn.modules.activation.GELU", FR_GELU},
    {"torch.nn.modules.activation.ReLU", FR_RELU},
    {"torch.nn.modules.activation.SiLU", FR_SILU},
    {"torch.nn.modules.activation.Sigmoid", FR_SIGMOID},
};

static void require_config(const pipeline *p) {
    if (!read_module_file(p, "config.json")) {
        fr_refuse(p->g, FR_NOT_FOUND, "modules.json lists \"%s\", which has no config.json",
                  p->folder);
    }
}

static void check_width(const pipeline *p, const char *key, fr_value x) {
    int32_t stated = fr_config_size(p->g, key);
    if (stated != fr_width(p->g, x)) {
        fr_refuse(p->g, FR_BAD_FILE, "%s/config.json: %s is %d, but the module is given %d",
                  p->folder, key, stated, fr_width(p->g, x));
    }
}

static fr_value *feature(pipeline *p, const char *name) {
    if (strcmp(name, SENTENCE) == 0) {
        return &p->pooler->embedding;
    }
    if (strcmp(name, "token_embeddings") != 0) {
        fr_refuse(p->g, FR_UNSUPPORTED, "%s/config.json: the feature \"%s\" is not supported",
                  p->folder, name);
    }
    return &p->tokens;
}

static fr_value take_input(pipeline *p) {
    fr_value x = *feature(p, fr_config_string_or(p->g, "module_input_name", SENTENCE));
    if (!x.id) {
        fr_refuse(p->g, FR_BAD_FILE, "modules.json: the module needs a Pooling module before it");
    }
    return x;
}

static void give_output(pipeline *p, fr_value y, bool is_normalised) {
    const char *input = fr_config_string_or(p->g, "module_input_name", SENTENCE);
    fr_value *output = feature(p, fr_config_string_or(p->g, "module_output_name", input));
    if (output != feature(p, input)) {
        fr_refuse(p->g, FR_UNSUPPORTED,
                  "%s/config.json: module_output_name must be the same as module_input_name",
                  p->folder);
    }
    *output = y;
    if (output == &p->pooler->embedding) {
        p->pooler->normalises = is_normalised;
    }
}

static void add_mode(pipeline *p, const char *name) {
    size_t i = 0;
    while (i < COUNT_OF(modes) && strcmp(modes[i].name, name) != 0) {
        i++;
    }
    if (i == COUNT_OF(modes)) {
        fr_refuse(p->g, FR_UNSUPPORTED, "%s/config.json: the pooling mode \"%s\" is not supported",
                  p->folder, name);
        return;
    }
    fr_value *all = &p->pooler->embedding;
    fr_value pooled = p->target->pool(p->g, modes[i].function, p->tokens);
    *all = all->id ? fr_concat(p->g, *all, pooled) : pooled;
    note_stage(p, "%s pooling", name);
}

void add_pooling(pipeline *p) {
    fr_graph *g = p->g;
    require_config(p);
    p->pooler->embedding = (fr_value){0};
    p->pooler->normalises = false;
    p->pooler->skips_prompt = !fr_config_bool_or(g, "include_prompt", true);
    if (fr_config_kind_of(g, "pooling_mode") == FR_CONFIG_LIST) {
        for (int32_t i = 0; i < fr_config_length(g, "pooling_mode") && fr_ok(g); i++) {
            char key[32];
            (void)snprintf(key, sizeof key, "pooling_mode.%d", i);
            add_mode(p, fr_config_string(g, key));
        }
    } else if (fr_config_has(g, "pooling_mode")) {
        add_mode(p, fr_config_string(g, "pooling_mode"));
    } else {
        for (size_t i = 0; i < COUNT_OF(modes); i++) {
            if (fr_config_bool_or(g, modes[i].old_key, false)) {
                add_mode(p, modes[i].name);
            }
        }
    }
    if (!p->pooler->embedding.id) {
        add_mode(p, "mean");
    }
}

static size_t read_activation(const pipeline *p) {
    const char *path = fr_config_string_or(p->g, "activation_function", activations[0].class_path);
    for (size_t i = 0; i < COUNT_OF(activations); i++) {
        if (strcmp(path, activations[i].class_path) == 0) {
            return i;
        }
    }
    fr_refuse(p->g, FR_UNSUPPORTED, "%s/config.json: the activation_function %s is not supported",
              p->folder, path);
    return 0;
}

void add_dense(pipeline *p) {
    fr_graph *g = p->g;
    require_config(p);
    p->target->add_weights(g, p->folder);
    fr_value x = take_input(p);
    check_width(p, "in_features", x);
    int32_t outputs = fr_config_size(g, "out_features");
    size_t activation = read_activation(p);
    fr_value y = fr_linear(g, x, "linear", outputs, fr_config_bool_or(g, "bias", true));
    if (activations[activation].function != FR_IDENTITY) {
        y = fr_unary(g, activations[activation].function, y, 0);
    }
    if (fr_config_bool_or(g, "use_residual", false)) {
        y = fr_add(g, y,
                   outputs == fr_width(g, x) ? x : fr_linear(g, x, "residual", outputs, false));
    }
    give_output(p, y, false);
    note_stage(p, "Dense to %d (%s)", outputs,
               strrchr(activations[activation].class_path, '.') + 1);
}

void add_layer_norm(pipeline *p) {
    require_config(p);
    p->target->add_weights(p->g, p->folder);
    fr_value x = take_input(p);
    check_width(p, "dimension", x);
    give_output(p, fr_layer_norm(p->g, x, "norm", fr_width(p->g, x), 1e-5F, true), false);
    note_stage(p, "LayerNorm");
}

/* Unit length is a mean square of 1 / width. A length below 1e-12 is not scaled up to 1. */
void add_normalize(pipeline *p) {
    read_module_file(p, "config.json"); /* old folders have none */
    fr_value x = take_input(p);
    float width = (float)fr_width(p->g, x);
    fr_value y = fr_norm(p->g, x, (fr_norm_desc){.epsilon = 1e-24F / width});
    give_output(p, fr_scale(p->g, y, 1 / sqrtf(width)), true);
    note_stage(p, "Normalize");
}
