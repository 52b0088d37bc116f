#include "compose/base.h"

#include "hub/files.h"
#include "hub/hub.h"
#include "input.h"

#include <ferrule/kit/error.h>
#include <string.h>

enum { MAX_SIZE = 1 << 24, MAX_LAYERS = 1 << 12 };

static bool is_type(const base_model *self, const char *type) {
    return strcmp(tree_text(self->config, "model_type"), type) == 0;
}

/* A fallback below `least` makes the key required. */
static fr_status read_size(const base_model *self, const char *key, int64_t least, int64_t fallback,
                           int64_t *size, fr_error *error) {
    json_object *value = tree_get(self->config, key);
    int most = size == &self->layers ? MAX_LAYERS : MAX_SIZE;
    *size = value ? json_object_get_int64(value) : fallback;
    return *size >= least && (!value || is_integer_in(value, least, most))
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "%s must be a whole number from %d to %d", key,
                         (int)least, most);
}

static fr_status check_kind(const base_model *self, fr_error *error) {
    if (is_type(self, "granite_switch")) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "the model is composed already; start from its base, with every adapter");
    }
    if (!is_type(self, "granite") && !is_type(self, "granitemoe") &&
        !is_type(self, "granitemoehybrid")) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "model_type is \"%s\", not granite, granitemoe or granitemoehybrid",
                       tree_text(self->config, "model_type"));
    }
    const char *unsupported = tree_get(self->config, "quantization_config") ? "quantization_config"
                              : tree_bool(self->config, "mlp_bias")         ? "mlp_bias"
                                                                            : NULL;
    return unsupported ? FR_FAIL(error, FR_UNSUPPORTED, "Granite Switch has no %s", unsupported)
                       : FR_OK;
}

static fr_status check_attention_only(const base_model *self, fr_error *error) {
    json_object *types = tree_get(self->config, "layer_types");
    for (size_t i = 0; i < (size_t)self->layers; i++) {
        const char *type = i < tree_length(types) ? tree_text_at(types, i) : "mamba";
        if (strcmp(type, "attention") != 0 && strcmp(type, "full_attention") != 0) {
            return FR_FAIL(error, FR_UNSUPPORTED,
                           "by layer_types, layer %zu is \"%s\"; Granite Switch has only attention",
                           i, type);
        }
    }
    return FR_OK;
}

static fr_status read_mlp(base_model *self, fr_error *error) {
    self->rotary = true;
    FR_TRY(read_size(self, "intermediate_size", 1, 0, &self->expert_width, error));
    if (is_type(self, "granite")) {
        self->mlp_width = self->expert_width;
        return FR_OK;
    }
    if (is_type(self, "granitemoe")) {
        return read_size(self, "num_local_experts", 1, 8, &self->experts, error);
    }
    self->rotary = strcmp(tree_text(self->config, "position_embedding_type"), "rope") == 0;
    FR_TRY(check_attention_only(self, error));
    FR_TRY(read_size(self, "num_local_experts", 0, 8, &self->experts, error));
    return read_size(self, "shared_intermediate_size", !self->experts, 1024, &self->mlp_width,
                     error);
}

static void name_sites(base_model *self, int64_t keys) {
    int64_t hidden = self->hidden;
    int64_t width = self->mlp_width;
    projection *sites = self->sites;
    sites[QUERY] = (projection){"self_attn.q_proj", hidden, hidden, hidden};
    sites[KEY] = (projection){"self_attn.k_proj", hidden, keys, keys};
    sites[VALUE] = (projection){"self_attn.v_proj", hidden, keys, keys};
    sites[ATTENDED] = (projection){"self_attn.o_proj", hidden, hidden, hidden};
    sites[CROSS] = (projection){"cross_stream", hidden, hidden, hidden};
    if (is_type(self, "granite")) {
        sites[GATE] = (projection){"mlp.gate_proj", hidden, width, width};
        sites[UP] = (projection){"mlp.up_proj", hidden, width, width};
        sites[DOWN] = (projection){"mlp.down_proj", width, hidden, hidden};
    } else if (width) {
        sites[GATE] = (projection){"shared_mlp.input_linear", hidden, width, 2 * width};
        sites[UP] = (projection){"shared_mlp.input_linear", hidden, width, 2 * width, width};
        sites[DOWN] = (projection){"shared_mlp.output_linear", width, hidden, hidden};
    }
}

static fr_status read_config(base_model *self, fr_error *error) {
    int64_t heads;
    int64_t kv_heads;
    FR_TRY(check_kind(self, error));
    FR_TRY(read_size(self, "vocab_size", 1, 0, &self->vocabulary, error));
    FR_TRY(read_size(self, "hidden_size", 1, 0, &self->hidden, error));
    FR_TRY(read_size(self, "num_hidden_layers", 1, 0, &self->layers, error));
    FR_TRY(read_size(self, "num_attention_heads", 1, 0, &heads, error));
    FR_TRY(read_size(self, "num_key_value_heads", 1, heads, &kv_heads, error));
    FR_TRY(read_size(self, "head_dim", 1, self->hidden / heads, &self->head_size, error));
    if (heads * self->head_size != self->hidden) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "Granite Switch needs head_dim times num_attention_heads to be hidden_size");
    }
    FR_TRY(read_mlp(self, error));
    name_sites(self, kv_heads * self->head_size);
    return FR_OK;
}

fr_status base_open(base_model *self, const char *model, fr_error *error) {
    static const char *const side_files[] = {"tokenizer_config.json", "special_tokens_map.json",
                                             "chat_template.jinja", NULL};
    char path[PATH_MAX];
    FR_TRY(hub_resolve_with(model, true, side_files, self->folder, error));
    FR_TRY(format_path(path, error, "%s/config.json", self->folder));
    FR_TRY(read_map(self->folder, "config.json", &self->config, error));
    FR_TRY(located(read_config(self, error), path, error));
    FR_TRY(store_open(&self->weights, self->folder, "model", error));
    const stored *embedding = store_find(&self->weights, "model.embed_tokens.weight");
    self->type = embedding ? embedding->type : F32;
    return FR_OK;
}

void base_close(base_model *self) {
    json_object_put(self->config);
    store_close(&self->weights);
}
