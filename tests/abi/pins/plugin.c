#include "pins.h"

#include <ferrule/plugin/config.h>
#include <ferrule/plugin/functions.h>
#include <ferrule/plugin/graph.h>
#include <ferrule/plugin/graph_api.h>
#include <ferrule/plugin/layer.h>
#include <ferrule/plugin/registration.h>

/* plugin/config.h */
FUNCTION(fr_config_section, void(fr_graph *, const char *));
FUNCTION(fr_config_kind_of, fr_config_kind(fr_graph *, const char *));
FUNCTION(fr_config_has, int32_t(fr_graph *, const char *));
FUNCTION(fr_config_length, int32_t(fr_graph *, const char *));
FUNCTION(fr_config_key, const char *(fr_graph *, const char *, int32_t));
FUNCTION(fr_config_bool, int32_t(fr_graph *, const char *));
FUNCTION(fr_config_bool_or, int32_t(fr_graph *, const char *, int32_t));
FUNCTION(fr_config_integer, int64_t(fr_graph *, const char *, int64_t, int64_t));
FUNCTION(fr_config_integer_or, int32_t(fr_graph *, const char *, int32_t, int32_t, int32_t));
FUNCTION(fr_config_size, int32_t(fr_graph *, const char *));
FUNCTION(fr_config_size_or, int32_t(fr_graph *, const char *, int32_t));
FUNCTION(fr_config_real, double(fr_graph *, const char *));
FUNCTION(fr_config_real_or, double(fr_graph *, const char *, double));
FUNCTION(fr_config_string, const char *(fr_graph *, const char *));
FUNCTION(fr_config_string_or, const char *(fr_graph *, const char *, const char *));

/* plugin/functions.h */
VALUE(FR_IDENTITY, 0);
VALUE(FR_SILU, 1);
VALUE(FR_GELU, 2);
VALUE(FR_GELU_TANH, 3);
VALUE(FR_RELU, 4);
VALUE(FR_RELU_SQUARED, 5);
VALUE(FR_SIGMOID, 6);
VALUE(FR_TANH, 7);
VALUE(FR_EXP, 8);
VALUE(FR_SOFTPLUS, 9);
VALUE(FR_RSQRT, 10);
VALUE(FR_SCALE, 64);
VALUE(FR_SHIFT, 65);
VALUE(FR_SOFT_CAP, 66);
VALUE(FR_ADD, 0);
VALUE(FR_SUBTRACT, 1);
VALUE(FR_MULTIPLY, 2);
VALUE(FR_DIVIDE, 3);
VALUE(FR_REDUCE_SUM, 0);
VALUE(FR_REDUCE_MEAN, 1);
VALUE(FR_REDUCE_MAX, 2);
VALUE(FR_POOL_LAST, 0);
VALUE(FR_POOL_FIRST, 1);
VALUE(FR_POOL_MAX, 2);
VALUE(FR_POOL_MEAN, 3);
VALUE(FR_POOL_ROOT_MEAN, 4);
VALUE(FR_POOL_WEIGHTED_MEAN, 5);

/* plugin/graph.h */
VALUE(FR_MAX_NAME, 256);
FUNCTION(fr_refuse, void(fr_graph *, fr_status, const char *, ...));
FUNCTION(fr_warn, void(fr_graph *, const char *, ...));
FUNCTION(fr_refuse_token, void(fr_graph *, int32_t, int32_t, const char *));
FUNCTION(fr_ok, int32_t(fr_graph *));
FUNCTION(fr_requested_context, int32_t(fr_graph *));
FUNCTION(fr_set_context, void(fr_graph *, int64_t));
FUNCTION(fr_set_logits, void(fr_graph *, fr_value));
FUNCTION(fr_wants_embeddings, int32_t(fr_graph *));
FUNCTION(fr_set_hidden, void(fr_graph *, fr_value, int64_t));
FUNCTION(fr_declare_adapter, int32_t(fr_graph *, const char *, int32_t));
FUNCTION(fr_request_transform, void(fr_graph *, const char *));
FUNCTION(fr_enter, void(fr_graph *, const char *, ...));
FUNCTION(fr_leave, void(fr_graph *));
FUNCTION(fr_name, fr_value(fr_graph *, fr_value, const char *));
FUNCTION(fr_find, fr_value(fr_graph *, const char *, ...));
FUNCTION(fr_width, int32_t(fr_graph *, fr_value));
FUNCTION(fr_optional_prefix, void(fr_graph *, const char *));
FUNCTION(fr_stored_prefix, void(fr_graph *, const char *, const char *));
FUNCTION(fr_has_weight, int32_t(fr_graph *, const char *));
FUNCTION(fr_matrix, fr_value(fr_graph *, const char *, int64_t, int64_t));
FUNCTION(fr_transposed_matrix, fr_value(fr_graph *, const char *, int64_t, int64_t));
FUNCTION(fr_stack, fr_value(fr_graph *, const char *, int64_t, int64_t, int64_t));
FUNCTION(fr_alias, void(fr_graph *, fr_value, const char *));
FUNCTION(fr_alias_rows, void(fr_graph *, fr_value, const char *, int64_t, int64_t));
FUNCTION(fr_tie, int32_t(fr_graph *, fr_value, const char *));
FUNCTION(fr_vector, fr_value(fr_graph *, const char *, int64_t));
FUNCTION(fr_row, fr_value(fr_graph *, fr_value, int64_t));
FUNCTION(fr_constant, fr_value(fr_graph *, const float *, int64_t));
FUNCTION(fr_ignore, void(fr_graph *, const char *));
FUNCTION(fr_embed, fr_value(fr_graph *, fr_value, fr_embed_index));
FUNCTION(fr_embed_by_count, fr_value(fr_graph *, fr_value, int32_t));
FUNCTION(fr_matmul, fr_value(fr_graph *, fr_value, fr_value, fr_value));
FUNCTION(fr_linear_with, fr_value(fr_graph *, fr_value, const char *, int64_t, int32_t,
                                  fr_value (*)(fr_graph *, const char *, int64_t, int64_t)));
FUNCTION(fr_linear, fr_value(fr_graph *, fr_value, const char *, int64_t, int32_t));
FUNCTION(fr_transposed_linear, fr_value(fr_graph *, fr_value, const char *, int64_t, int32_t));
FUNCTION(fr_norm, fr_value(fr_graph *, fr_value, fr_norm_desc));
FUNCTION(fr_rms_norm, fr_value(fr_graph *, fr_value, const char *, int32_t, float));
FUNCTION(fr_layer_norm, fr_value(fr_graph *, fr_value, const char *, int32_t, float, int32_t));
FUNCTION(fr_rope, fr_value(fr_graph *, fr_value, fr_rope_desc));
FUNCTION(fr_attention, fr_value(fr_graph *, fr_value, fr_value, fr_value, fr_attention_desc));
FUNCTION(fr_shared_attention, fr_value(fr_graph *, fr_value, fr_value));
FUNCTION(fr_bidirectional_attention,
         fr_value(fr_graph *, fr_value, fr_value, fr_value, fr_bidirectional_desc));
FUNCTION(fr_latent_attention, fr_value(fr_graph *, fr_value, fr_value, fr_latent_attention_desc));
FUNCTION(fr_mamba2, fr_value(fr_graph *, fr_value, fr_mamba2_desc));
FUNCTION(fr_route, fr_value(fr_graph *, fr_value, fr_route_desc));
FUNCTION(fr_experts, fr_value(fr_graph *, fr_value, fr_value, fr_experts_desc));
FUNCTION(fr_unary, fr_value(fr_graph *, fr_unary_function, fr_value, float));
FUNCTION(fr_binary, fr_value(fr_graph *, fr_binary_function, fr_value, fr_value));
FUNCTION(fr_add, fr_value(fr_graph *, fr_value, fr_value));
FUNCTION(fr_multiply, fr_value(fr_graph *, fr_value, fr_value));
FUNCTION(fr_scale, fr_value(fr_graph *, fr_value, float));
FUNCTION(fr_rounded_scale, fr_value(fr_graph *, fr_value, float));
FUNCTION(fr_reduce, fr_value(fr_graph *, fr_reduce_function, fr_value, int64_t));
FUNCTION(fr_slice, fr_value(fr_graph *, fr_value, int64_t, int64_t));
FUNCTION(fr_concat, fr_value(fr_graph *, fr_value, fr_value));
FUNCTION(fr_call_layer, fr_value(fr_graph *, const char *, fr_call));

/* plugin/graph_api.h */
FIELD(fr_value, id, 0, int32_t);
SIZE(fr_value, 4);

FIELD(fr_norm_desc, struct_size, 0, uint32_t);
FIELD(fr_norm_desc, size, 4, int32_t);
FIELD(fr_norm_desc, epsilon, 8, float);
FIELD(fr_norm_desc, centred, 12, int32_t);
FIELD(fr_norm_desc, gain, 16, fr_value);
FIELD(fr_norm_desc, bias, 20, fr_value);
FIELD(fr_norm_desc, gain_offset, 24, float);
FIELD(fr_norm_desc, gain_factor, 28, float);

FIELD(fr_rope_desc, struct_size, 0, uint32_t);
FIELD(fr_rope_desc, head_size, 4, int32_t);
FIELD(fr_rope_desc, frequencies, 8, fr_value);
FIELD(fr_rope_desc, interleaved, 12, int32_t);
FIELD(fr_rope_desc, magnitude, 16, float);

FIELD(fr_attention_desc, struct_size, 0, uint32_t);
FIELD(fr_attention_desc, head_size, 4, int32_t);
FIELD(fr_attention_desc, window, 8, int32_t);
FIELD(fr_attention_desc, scale, 12, float);
FIELD(fr_attention_desc, soft_cap, 16, float);
FIELD(fr_attention_desc, reserved, 20, int32_t);
FIELD(fr_attention_desc, label, 24, const char *);

FIELD(fr_bidirectional_desc, struct_size, 0, uint32_t);
FIELD(fr_bidirectional_desc, head_size, 4, int32_t);
FIELD(fr_bidirectional_desc, window, 8, int32_t);
FIELD(fr_bidirectional_desc, scale, 12, float);
FIELD(fr_bidirectional_desc, soft_cap, 16, float);
FIELD(fr_bidirectional_desc, bias, 20, fr_value);
FIELD(fr_bidirectional_desc, buckets, 24, fr_value);

FIELD(fr_latent_attention_desc, struct_size, 0, uint32_t);
FIELD(fr_latent_attention_desc, key_size, 4, int32_t);
FIELD(fr_latent_attention_desc, value_size, 8, int32_t);
FIELD(fr_latent_attention_desc, expansion, 12, fr_value);
FIELD(fr_latent_attention_desc, gain, 16, fr_value);
FIELD(fr_latent_attention_desc, epsilon, 20, float);
FIELD(fr_latent_attention_desc, scale, 24, float);
FIELD(fr_latent_attention_desc, frequencies, 28, fr_value);
FIELD(fr_latent_attention_desc, interleaved, 32, int32_t);
FIELD(fr_latent_attention_desc, magnitude, 36, float);

FIELD(fr_mamba2_desc, struct_size, 0, uint32_t);
FIELD(fr_mamba2_desc, heads, 4, int32_t);
FIELD(fr_mamba2_desc, head_size, 8, int32_t);
FIELD(fr_mamba2_desc, state_size, 12, int32_t);
FIELD(fr_mamba2_desc, groups, 16, int32_t);
FIELD(fr_mamba2_desc, convolution, 20, fr_value);
FIELD(fr_mamba2_desc, convolution_bias, 24, fr_value);
FIELD(fr_mamba2_desc, step_bias, 28, fr_value);
FIELD(fr_mamba2_desc, log_decay, 32, fr_value);
FIELD(fr_mamba2_desc, skip, 36, fr_value);
FIELD(fr_mamba2_desc, gain, 40, fr_value);
FIELD(fr_mamba2_desc, norm_per_group, 44, int32_t);
FIELD(fr_mamba2_desc, epsilon, 48, float);
FIELD(fr_mamba2_desc, least_step, 52, float);
FIELD(fr_mamba2_desc, most_step, 56, float);

FIELD(fr_route_desc, struct_size, 0, uint32_t);
FIELD(fr_route_desc, chosen, 4, int32_t);
FIELD(fr_route_desc, renormalise, 8, int32_t);
FIELD(fr_route_desc, expert_scales, 12, fr_value);
FIELD(fr_route_desc, factor, 16, float);
FIELD(fr_route_desc, sigmoid, 20, int32_t);
FIELD(fr_route_desc, choice_bias, 24, fr_value);
FIELD(fr_route_desc, groups, 28, int32_t);
FIELD(fr_route_desc, kept_groups, 32, int32_t);

FIELD(fr_experts_desc, struct_size, 0, uint32_t);
FIELD(fr_experts_desc, activation, 4, fr_unary_function);
FIELD(fr_experts_desc, gate, 8, fr_value);
FIELD(fr_experts_desc, up, 12, fr_value);
FIELD(fr_experts_desc, gate_up, 16, fr_value);
FIELD(fr_experts_desc, down, 20, fr_value);

FIELD(fr_call, struct_size, 0, uint32_t);
FIELD(fr_call, inputs, 4, fr_value[8]);
FIELD(fr_call, integers, 36, int32_t[8]);
FIELD(fr_call, reals, 68, float[8]);

VALUE(FR_CONFIG_ABSENT, 0);
VALUE(FR_CONFIG_NULL, 1);
VALUE(FR_CONFIG_BOOL, 2);
VALUE(FR_CONFIG_NUMBER, 3);
VALUE(FR_CONFIG_STRING, 4);
VALUE(FR_CONFIG_LIST, 5);
VALUE(FR_CONFIG_MAP, 6);
VALUE(FR_BY_TOKEN, 0);
VALUE(FR_BY_POSITION, 1);

FIELD(fr_graph_api, struct_size, 0, uint32_t);
FIELD(fr_graph_api, reserved, 4, uint32_t);
FIELD(fr_graph_api, refuse, 8, void (*)(fr_graph *, fr_status, const char *));
FIELD(fr_graph_api, warn, 16, void (*)(fr_graph *, const char *));
FIELD(fr_graph_api, ok, 24, int32_t (*)(fr_graph *));
FIELD(fr_graph_api, config_section, 32, void (*)(fr_graph *, const char *));
FIELD(fr_graph_api, config_kind, 40, fr_config_kind (*)(fr_graph *, const char *));
FIELD(fr_graph_api, config_length, 48, int32_t (*)(fr_graph *, const char *));
FIELD(fr_graph_api, config_key, 56, const char *(*)(fr_graph *, const char *, int32_t));
FIELD(fr_graph_api, config_bool, 64, int32_t (*)(fr_graph *, const char *));
FIELD(fr_graph_api, config_integer, 72, int64_t (*)(fr_graph *, const char *, int64_t, int64_t));
FIELD(fr_graph_api, config_real, 80, double (*)(fr_graph *, const char *));
FIELD(fr_graph_api, config_string, 88, const char *(*)(fr_graph *, const char *));
FIELD(fr_graph_api, requested_context, 96, int32_t (*)(fr_graph *));
FIELD(fr_graph_api, wants_embeddings, 104, int32_t (*)(fr_graph *));
FIELD(fr_graph_api, set_context, 112, void (*)(fr_graph *, int64_t));
FIELD(fr_graph_api, set_logits, 120, void (*)(fr_graph *, fr_value));
FIELD(fr_graph_api, set_hidden, 128, void (*)(fr_graph *, fr_value, int64_t));
FIELD(fr_graph_api, refuse_token, 136, void (*)(fr_graph *, int32_t, int32_t, const char *));
FIELD(fr_graph_api, declare_adapter, 144, int32_t (*)(fr_graph *, const char *, int32_t));
FIELD(fr_graph_api, request_transform, 152, void (*)(fr_graph *, const char *));
FIELD(fr_graph_api, enter, 160, void (*)(fr_graph *, const char *));
FIELD(fr_graph_api, leave, 168, void (*)(fr_graph *));
FIELD(fr_graph_api, name, 176, fr_value (*)(fr_graph *, fr_value, const char *));
FIELD(fr_graph_api, find, 184, fr_value (*)(fr_graph *, const char *));
FIELD(fr_graph_api, width, 192, int32_t (*)(fr_graph *, fr_value));
FIELD(fr_graph_api, stored_prefix, 200, void (*)(fr_graph *, const char *, const char *));
FIELD(fr_graph_api, has_weight, 208, int32_t (*)(fr_graph *, const char *));
FIELD(fr_graph_api, matrix, 216, fr_value (*)(fr_graph *, const char *, int64_t, int64_t));
FIELD(fr_graph_api, transposed_matrix, 224,
      fr_value (*)(fr_graph *, const char *, int64_t, int64_t));
FIELD(fr_graph_api, stack, 232, fr_value (*)(fr_graph *, const char *, int64_t, int64_t, int64_t));
FIELD(fr_graph_api, vector, 240, fr_value (*)(fr_graph *, const char *, int64_t));
FIELD(fr_graph_api, row, 248, fr_value (*)(fr_graph *, fr_value, int64_t));
FIELD(fr_graph_api, constant, 256, fr_value (*)(fr_graph *, const float *, int64_t));
FIELD(fr_graph_api, alias, 264, void (*)(fr_graph *, fr_value, const char *, int64_t, int64_t));
FIELD(fr_graph_api, tie, 272, int32_t (*)(fr_graph *, fr_value, const char *));
FIELD(fr_graph_api, ignore, 280, void (*)(fr_graph *, const char *));
FIELD(fr_graph_api, embed, 288, fr_value (*)(fr_graph *, fr_value, fr_embed_index));
FIELD(fr_graph_api, embed_by_count, 296, fr_value (*)(fr_graph *, fr_value, int32_t));
FIELD(fr_graph_api, matmul, 304, fr_value (*)(fr_graph *, fr_value, fr_value, fr_value));
FIELD(fr_graph_api, norm, 312, fr_value (*)(fr_graph *, fr_value, const fr_norm_desc *));
FIELD(fr_graph_api, rope, 320, fr_value (*)(fr_graph *, fr_value, const fr_rope_desc *));
FIELD(fr_graph_api, attention, 328,
      fr_value (*)(fr_graph *, fr_value, fr_value, fr_value, const fr_attention_desc *));
FIELD(fr_graph_api, shared_attention, 336, fr_value (*)(fr_graph *, fr_value, fr_value));
FIELD(fr_graph_api, bidirectional_attention, 344,
      fr_value (*)(fr_graph *, fr_value, fr_value, fr_value, const fr_bidirectional_desc *));
FIELD(fr_graph_api, latent_attention, 352,
      fr_value (*)(fr_graph *, fr_value, fr_value, const fr_latent_attention_desc *));
FIELD(fr_graph_api, mamba2, 360, fr_value (*)(fr_graph *, fr_value, const fr_mamba2_desc *));
FIELD(fr_graph_api, route, 368, fr_value (*)(fr_graph *, fr_value, const fr_route_desc *));
FIELD(fr_graph_api, experts, 376,
      fr_value (*)(fr_graph *, fr_value, fr_value, const fr_experts_desc *));
FIELD(fr_graph_api, unary, 384, fr_value (*)(fr_graph *, fr_unary_function, fr_value, float));
FIELD(fr_graph_api, binary, 392, fr_value (*)(fr_graph *, fr_binary_function, fr_value, fr_value));
FIELD(fr_graph_api, rounded_scale, 400, fr_value (*)(fr_graph *, fr_value, float));
FIELD(fr_graph_api, reduce, 408, fr_value (*)(fr_graph *, fr_reduce_function, fr_value, int64_t));
FIELD(fr_graph_api, slice, 416, fr_value (*)(fr_graph *, fr_value, int64_t, int64_t));
FIELD(fr_graph_api, concat, 424, fr_value (*)(fr_graph *, fr_value, fr_value));
FIELD(fr_graph_api, call_layer, 432, fr_value (*)(fr_graph *, const char *, const fr_call *));

FIELD(fr_graph, api, 0, const fr_graph_api *);

/* plugin/layer.h */
VALUE(FR_MAX_LAYER_INPUTS, 8);
VALUE(FR_MAX_LAYER_SETTINGS, 8);
VALUE(FR_MAX_LAYER_PARAMETERS, 32);
VALUE(FR_ARG_OUTPUT, 1);
VALUE(FR_ARG_OUTPUT_WIDTH, 2);
VALUE(FR_ARG_ROWS, 3);
VALUE(FR_ARG_POSITIONS, 4);
VALUE(FR_ARG_SCRATCH, 5);
VALUE(FR_ARG_STREAM, 6);
VALUE(FR_ARG_TASK, 7);
VALUE(FR_ARG_RUNS, 8);
VALUE(FR_ARG_RUN_COUNT, 9);
VALUE(FR_ARG_TARGETS, 10);
VALUE(FR_ARG_STATE_OFFSET, 11);
VALUE(FR_ARG_INPUT(1), 257);
VALUE(FR_ARG_WEIGHT(1), 1281);
VALUE(FR_ARG_INPUT_WIDTH(1), 513);
VALUE(FR_ARG_INTEGER(1), 769);
VALUE(FR_ARG_REAL(1), 1025);

FIELD(fr_run, first_row, 0, int32_t);
FIELD(fr_run, row_count, 4, int32_t);
FIELD(fr_run, source, 8, const float *);
SIZE(fr_run, 16);

VALUE(FR_CAPTURE_DEFAULT, 0);
VALUE(FR_CAPTURE_ALWAYS, 1);
VALUE(FR_CAPTURE_UNIFORM_DECODE, 2);
VALUE(FR_CAPTURE_NEVER, 3);

FIELD(fr_layer_shape, struct_size, 0, uint32_t);
FIELD(fr_layer_shape, input_count, 4, int32_t);
FIELD(fr_layer_shape, input_widths, 8, const int32_t *);
FIELD(fr_layer_shape, input_rows, 16, const int32_t *);
FIELD(fr_layer_shape, integers, 24, const int32_t *);
FIELD(fr_layer_shape, reals, 32, const float *);
FIELD(fr_layer_shape, output_width, 40, int32_t);
FIELD(fr_layer_shape, scratch_bytes_per_row, 44, int32_t);
FIELD(fr_layer_shape, state_floats, 48, int32_t);
FIELD(fr_layer_shape, cpu_tasks, 52, int32_t);

FIELD(fr_layer, struct_size, 0, uint32_t);
FIELD(fr_layer, reserved, 4, uint32_t);
FIELD(fr_layer, name, 8, const char *);
FIELD(fr_layer, shape, 16, const char *(*)(fr_layer_shape *));
FIELD(fr_layer, signature, 24, const int32_t *);
FIELD(fr_layer, signature_length, 32, int32_t);
FIELD(fr_layer, graph_capture, 36, fr_graph_capture);
FIELD(fr_layer, cpu, 40, fr_layer_function);
FIELD(fr_layer, cuda, 48, fr_layer_function);

/* plugin/registration.h */
FIELD(fr_plugin, struct_size, 0, uint32_t);
FIELD(fr_plugin, abi_version, 4, uint32_t);
FIELD(fr_plugin, name, 8, const char *);
FIELD(fr_plugin, version, 16, const char *);
FIELD(fr_plugin, register_all, 24, void (*)(fr_registry *));

FUNCTION(fr_plugin_entry, const fr_plugin *(void));

FIELD(fr_architecture, struct_size, 0, uint32_t);
FIELD(fr_architecture, reserved, 4, uint32_t);
FIELD(fr_architecture, model_type, 8, const char *);
FIELD(fr_architecture, class_name, 16, const char *);
FIELD(fr_architecture, build, 24, void (*)(fr_graph *, const void *));
FIELD(fr_architecture, data, 32, const void *);

VALUE(FR_OPTIONAL, 0);
VALUE(FR_REQUIRED, 1);

FIELD(fr_registry_api, struct_size, 0, uint32_t);
FIELD(fr_registry_api, abi_version, 4, uint32_t);
FIELD(fr_registry_api, add_architecture, 8, void (*)(fr_registry *, const fr_architecture *));
FIELD(fr_registry_api, add_layer, 16, void (*)(fr_registry *, const fr_layer *));
FIELD(fr_registry_api, add_hook, 24,
      void (*)(fr_registry *, const char *, const char *, const void *, fr_hook_need));

FIELD(fr_registry, api, 0, const fr_registry_api *);

FUNCTION(fr_add_architecture, void(fr_registry *, fr_architecture));
FUNCTION(fr_add_layer, void(fr_registry *, fr_layer));
FUNCTION(fr_add_hook, void(fr_registry *, const char *, const char *, const void *, fr_hook_need));
