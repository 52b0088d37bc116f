#include "compose/composition.h"
#include "hub/files.h"
#include "input.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

/* Raised only if a reader must treat what is written from then on differently. */
enum { COMPOSE_FORMAT = 1 };

/* granite-switch keeps its routing in two more cache slots, and counts them as layers. */
enum { SWITCH_LAYERS = 2 };

/* The keys that transformers reads in a base, with the same defaults as in the composed model. */
static const char *const inherited[] = {
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_experts_per_tok",
    "hidden_act",
    "rms_norm_eps",
    "attention_bias",
    "attention_dropout",
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "initializer_range",
    "use_cache",
    "fused_add_norm",
};

static const char constants[] =
    "{\"architectures\": [\"GraniteSwitchForCausalLM\"], \"model_type\": \"granite_switch\","
    " \"ms_code_m\": 6, \"ms_code_type\": \"kerdock\", \"ms_memory_gain\": 28.0,"
    " \"ms_counting_head_dim\": 32, \"control_token_gain\": 15.0, \"switch_head_dim\": 32,"
    " \"asr_enabled\": false, \"asr_model_id\": null, \"asr_device\": \"cuda\","
    " \"asr_dtype\": null, \"asr_pipeline_kwargs\": null, \"asr_generate_kwargs\": null,"
    " \"asr_max_audio_clips\": 32, \"asr_chunk_length_s\": 120.0, \"asr_chunk_overlap_s\": 5.0,"
    " \"asr_self_chunks\": false}";

static void append(json_object *map, const char *key, json_object *value) {
    if (!tree_get(map, key)) {
        tree_set(map, key, tree_new_list());
    }
    tree_append(tree_get(map, key), allocated(value));
}

static void describe_base(const composition *self, json_object *config) {
    const base_model *base = &self->base;
    for (size_t i = 0; i < sizeof inherited / sizeof *inherited; i++) {
        json_object *value;
        if (json_object_object_get_ex(base->config, inherited[i], &value)) {
            tree_set(config, inherited[i], json_object_get(value));
        }
    }
    const char *dtype = tree_text(base->config, "dtype");
    dtype = *dtype ? dtype : tree_text(base->config, "torch_dtype");
    tree_set_text(config, "dtype", *dtype ? dtype : elements[base->type].config_name);
    tree_set_text(config, "position_embedding_type", base->rotary ? "rope" : "nope");
    tree_set_integer(config, "vocab_size", composed_vocabulary(self));
    tree_set_integer(config, "projection_head_dim", base->head_size);
    tree_set_integer(config, "num_local_experts", base->experts);
    tree_set_integer(config, "shared_intermediate_size", base->mlp_width);
    tree_set_integer(config, "num_hidden_layers", base->layers + SWITCH_LAYERS);
    for (int64_t i = 0; i < base->layers + SWITCH_LAYERS; i++) {
        append(config, "layer_types", json_object_new_string("full_attention"));
    }
    if (base->hidden % 64) { /* the config class checks its Mamba sizes, though none is used */
        tree_set_integer(config, "mamba_n_heads", 1);
    }
}

static json_object *describe_model(const composition *self) {
    json_object *config = allocated(json_tokener_parse(constants));
    int32_t cross_rank = stacked_rank(self, true);
    tree_set_integer(config, "ferrule_compose_format", COMPOSE_FORMAT);
    /* Without a version, transformers takes a large tokenizer for a faulty one of Mistral's. */
    tree_set_text(config, "transformers_version", "5.0.0");
    describe_base(self, config);
    tree_set_integer(config, "num_adapters", (int64_t)self->adapter_count);
    tree_set_integer(config, "max_lora_rank", stacked_rank(self, false));
    tree_set_bool(config, "dual_stream", cross_rank);
    tree_set(config, "cross_stream_rank",
             cross_rank ? allocated(json_object_new_int(cross_rank)) : NULL);
    for (const control *each = self->controls; each < self->controls + self->control_count;
         each++) {
        append(config, "adapter_token_ids", json_object_new_int(each->id));
        append(config, "adapter_substitute_token_ids", json_object_new_int(each->substitute));
        if (each->adapter) {
            append(config, "adapter_names", json_object_new_string(each->adapter->name));
            append(config, "adapter_ranks", json_object_new_int(each->adapter->rank));
        }
    }
    for (size_t i = 0; i < GROUP_COUNT; i++) {
        if (is_adapted(self, &site_groups[i])) {
            append(config, "lora_target_modules", json_object_new_string(site_groups[i].name));
        }
    }
    tree_set_bool(config, "asr_enabled", self->audio);
    if (self->asr_model) {
        tree_set_text(config, "asr_model_id", self->asr_model);
    }
    return config;
}

static void name_io_config(const adapter *owner, char name[PATH_MAX]) {
    (void)snprintf(name, PATH_MAX, "io_configs/%s/io.yaml", owner->name);
}

json_object *describe_adapters(const composition *self) {
    json_object *index = tree_new_map();
    json_object *model = tree_new_map();
    char *base_name = last_part(self->base_name);
    tree_set_integer(model, "num_adapters", (int64_t)self->adapter_count);
    tree_set_text(model, "base_model", tokens_is_utf8(&self->tokens, base_name) ? base_name : "");
    tree_set(index, "model_info", model);
    free(base_name);
    for (size_t i = self->base_reset; i < self->control_count; i++) {
        const adapter *owner = self->controls[i].adapter;
        json_object *entry = tree_new_map();
        json_object *token = tree_new_map();
        char io_config[PATH_MAX];
        name_io_config(owner, io_config);
        tree_set_text(token, "token", tree_text_at(self->tokens.added, i));
        tree_set_integer(token, "id", self->controls[i].id);
        tree_set_integer(entry, "adapter_index", owner - self->adapters + 1);
        tree_set_text(entry, "adapter_name", owner->name);
        tree_set_text(entry, "technology", adapter_kind_names[owner->kind]);
        tree_set(entry, "control_token", token);
        tree_set_text(entry, "io_config", io_config);
        append(index, "adapters", entry);
    }
    return index;
}

/* Clients expect one for each adapter. */
static fr_status write_io_config(const adapter *owner, output *out, fr_error *error) {
    static const char blank[] =
        "name: null\nmodel: null\nresponse_format: null\ntransformations: null\n";
    char name[PATH_MAX];
    name_io_config(owner, name);
    return has_file(owner->folder, "io.yaml")
               ? output_copy(out, name, owner->folder, "io.yaml", error)
               : output_text(out, name, blank, error);
}

fr_status write_side_files(const composition *self, output *out, fr_error *error) {
    static const char *const copied[] = {"generation_config.json", "special_tokens_map.json",
                                         "LICENSE"};
    for (size_t i = 0; i < sizeof copied / sizeof *copied; i++) {
        if (has_file(self->base.folder, copied[i])) {
            FR_TRY(output_copy(out, copied[i], self->base.folder, copied[i], error));
        }
    }
    for (size_t i = 0; i < self->adapter_count; i++) {
        FR_TRY(write_io_config(&self->adapters[i], out, error));
    }
    FR_TRY(output_json(out, "adapter_index.json", describe_adapters(self), error));
    return output_json(out, "config.json", describe_model(self), error);
}
