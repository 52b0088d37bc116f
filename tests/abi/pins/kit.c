#include "pins.h"

#include <ferrule/kit/blocks.h>
#include <ferrule/kit/deltas.h>
#include <ferrule/kit/error.h>
#include <ferrule/kit/gguf.h>
#include <ferrule/kit/mamba2.h>
#include <ferrule/kit/pattern.h>
#include <ferrule/kit/peft.h>
#include <ferrule/kit/rope.h>

/* kit/blocks.h */
FUNCTION(fr_kit_read_activation, fr_unary_function(fr_graph *, const char *, const char *));

FIELD(fr_kit_attention, desc, 0, fr_attention_desc);
FIELD(fr_kit_attention, rope, 32, fr_rope_desc);
FIELD(fr_kit_attention, heads, 52, int32_t);
FIELD(fr_kit_attention, kv_heads, 56, int32_t);
FIELD(fr_kit_attention, joined, 60, int32_t);
FIELD(fr_kit_attention, input_bias, 64, int32_t);
FIELD(fr_kit_attention, output_bias, 68, int32_t);
FIELD(fr_kit_attention, head_norms, 72, int32_t);
FIELD(fr_kit_attention, epsilon, 76, float);
FIELD(fr_kit_attention, output_width, 80, int32_t);

FUNCTION(fr_kit_self_attention,
         fr_value(fr_graph *, fr_value, const char *, const fr_kit_attention *));

FIELD(fr_kit_mlp, width, 0, int32_t);
FIELD(fr_kit_mlp, activation, 4, fr_unary_function);
FIELD(fr_kit_mlp, joined, 8, int32_t);
FIELD(fr_kit_mlp, bias, 12, int32_t);

FUNCTION(fr_kit_gated_mlp, fr_value(fr_graph *, fr_value, const char *, const fr_kit_mlp *));
FUNCTION(fr_kit_plain_mlp, fr_value(fr_graph *, fr_value, const char *, const fr_kit_mlp *));
FUNCTION(fr_kit_read_sigmoid_routing, fr_route_desc(fr_graph *, fr_route_desc));
FUNCTION(fr_kit_sigmoid_router,
         fr_value(fr_graph *, fr_value, const char *, int32_t, fr_route_desc));

FIELD(fr_kit_experts, count, 0, int32_t);
FIELD(fr_kit_experts, width, 4, int32_t);
FIELD(fr_kit_experts, activation, 8, fr_unary_function);

FUNCTION(fr_kit_gated_experts,
         fr_value(fr_graph *, fr_value, fr_value, const char *, const fr_kit_experts *));
FUNCTION(fr_kit_head, fr_value(fr_graph *, fr_value, fr_value, int32_t, int32_t));
FUNCTION(fr_kit_layer_input, fr_value(fr_graph *, int32_t));

/* kit/deltas.h */
FIELD(fr_kit_stacked_deltas, suffix, 0, const char *);
FIELD(fr_kit_stacked_deltas, padded_rank, 8, int32_t);
FIELD(fr_kit_stacked_deltas, ranks_key, 16, const char *);

FUNCTION(fr_kit_attach_stacked,
         void(fr_graph *, const fr_transform_target *, fr_product, fr_kit_stacked_deltas));

/* kit/error.h */
FUNCTION(fr_error_format, void(fr_error *, fr_status, const char *, ...));

/* kit/gguf.h */
FUNCTION(fr_kit_gguf_layer_count, int32_t(fr_graph *, const char *, int32_t));
FUNCTION(fr_kit_gguf_count, int32_t(fr_graph *, const char *));
FUNCTION(fr_kit_gguf_set_entry, void(const fr_gguf_config *, const char *, int32_t, const char *));
FUNCTION(fr_kit_gguf_head_size, int32_t(fr_graph *));
FUNCTION(fr_kit_gguf_state_head_size, double(fr_graph *));
FUNCTION(fr_kit_gguf_rope_type, const char *(fr_graph *));
FUNCTION(fr_kit_gguf_complete, void(fr_graph *, const fr_gguf_config *));
FUNCTION(fr_kit_add_gguf, void(fr_registry *, fr_gguf_hook));

/* kit/mamba2.h */
FIELD(fr_kit_mamba2, desc, 0, fr_mamba2_desc);
FIELD(fr_kit_mamba2, taps, 60, int32_t);
FIELD(fr_kit_mamba2, convolution_bias, 64, int32_t);
FIELD(fr_kit_mamba2, projection_bias, 68, int32_t);

FUNCTION(fr_kit_read_step_limits, void(fr_graph *, const char *, fr_mamba2_desc *));
FUNCTION(fr_kit_mamba2_mixer, fr_value(fr_graph *, fr_value, const char *, const fr_kit_mamba2 *));

/* kit/pattern.h */
VALUE(FR_KIT_MAX_PATTERN, 512);
VALUE(FR_KIT_MAX_PATTERN_STEPS, 1024);

FIELD(fr_kit_pattern_step, takes, 0, uint8_t[32]);
FIELD(fr_kit_pattern_step, link, 32, int16_t);
FIELD(fr_kit_pattern_step, kind, 34, char);
FIELD(fr_kit_pattern_step, repeat, 35, char);

FIELD(fr_kit_pattern, count, 0, int32_t);
FIELD(fr_kit_pattern, steps, 4, fr_kit_pattern_step[1024]);

FUNCTION(fr_kit_pattern_allow, void(fr_kit_pattern_step *, int, int));
FUNCTION(fr_kit_pattern_member, const char *(fr_kit_pattern_step *, const char *, const char *));
FUNCTION(fr_kit_pattern_class, const char *(fr_kit_pattern_step *, const char *));
FUNCTION(fr_kit_pattern_count, const char *(fr_kit_pattern *, const char *));
FUNCTION(fr_kit_pattern_repeat, const char *(fr_kit_pattern *, const char *));
FUNCTION(fr_kit_pattern_atom, const char *(fr_kit_pattern_step *, const char *));
FUNCTION(fr_kit_read_pattern, int32_t(fr_kit_pattern *, const char *));
FUNCTION(fr_kit_pattern_reach,
         void(const fr_kit_pattern *, int32_t, const char *, const char *, uint8_t *));
FUNCTION(fr_kit_pattern_matches, int32_t(const fr_kit_pattern *, const char *, int32_t));

/* kit/peft.h */
VALUE(FR_KIT_PEFT_DEFAULT, 8);
VALUE(FR_KIT_PEFT_MAX_RANK, 65536);

FIELD(fr_kit_peft_value, kind, 0, fr_config_kind);
FIELD(fr_kit_peft_value, number, 8, double);
FIELD(fr_kit_peft_value, text, 16, const char *);

FUNCTION(fr_kit_peft_among, int32_t(const char *, const char *));
FUNCTION(fr_kit_peft_is_set, int32_t(fr_kit_peft_value));
FUNCTION(fr_kit_peft_is_rank, int32_t(fr_kit_peft_value));
FUNCTION(fr_kit_peft_is_alpha, int32_t(fr_kit_peft_value));
FUNCTION(fr_kit_peft_misfit, const char *(const char *, fr_kit_peft_value));
FUNCTION(fr_kit_peft_objection, const char *(const char *, fr_kit_peft_value));
FUNCTION(fr_kit_peft_check_option, fr_status(const char *, fr_kit_peft_value, fr_error *));
FUNCTION(fr_kit_peft_scale, double(double, int32_t, int32_t));
FUNCTION(fr_kit_peft_key_matches, fr_status(const char *, const char *, int32_t *, fr_error *));
VALUE(FR_KIT_PEFT_WHOLE, -1);
VALUE(FR_KIT_PEFT_MAX_MODULE, 512);

FIELD(fr_kit_peft_config, read, 0, fr_kit_peft_value (*)(void *, const char *, int32_t));
FIELD(fr_kit_peft_config, data, 8, void *);

FUNCTION(fr_kit_peft_count, int32_t(fr_kit_peft_config, const char *));
FUNCTION(fr_kit_peft_item, fr_kit_peft_value(fr_kit_peft_config, const char *, int32_t));
FUNCTION(fr_kit_peft_names, fr_kit_peft_naming(fr_kit_peft_config, const char *, const char *));
VALUE(FR_KIT_PEFT_NO_LAYER, -1);
VALUE(FR_KIT_PEFT_ANY_LAYER, -2);
FUNCTION(fr_kit_peft_layer_after, long(const char *, const char *));
FUNCTION(fr_kit_peft_in_layers, int32_t(fr_kit_peft_config, const char *));
FUNCTION(fr_kit_peft_check_targeted, fr_status(fr_kit_peft_config, const char *, fr_error *));

/* kit/rope.h */
VALUE(FR_KIT_MAX_PAIRS, 256);

FIELD(fr_kit_rope, desc, 0, fr_rope_desc);
FIELD(fr_kit_rope, context, 24, int64_t);

FIELD(fr_kit_rope_source, section, 0, const char *);
FIELD(fr_kit_rope_source, type, 8, const char *);
FIELD(fr_kit_rope_source, theta, 16, double);
FIELD(fr_kit_rope_source, share, 24, double);
FIELD(fr_kit_rope_source, context, 32, int64_t);

FIELD(fr_kit_rope_reader, g, 0, fr_graph *);
FIELD(fr_kit_rope_reader, section, 8, const char *);
FIELD(fr_kit_rope_reader, key, 16, char[256]);
FIELD(fr_kit_rope_reader, pairs, 272, int32_t);
FIELD(fr_kit_rope_reader, theta, 280, double);
FIELD(fr_kit_rope_reader, magnitude, 288, double);
FIELD(fr_kit_rope_reader, context, 296, int64_t);
FIELD(fr_kit_rope_reader, frequencies, 304, float[256]);

FUNCTION(fr_kit_rope_key, const char *(fr_kit_rope_reader *, const char *));
FUNCTION(fr_kit_rope_number, double(fr_kit_rope_reader *, const char *, double));
FUNCTION(fr_kit_rope_trained_context, double(fr_kit_rope_reader *));
FUNCTION(fr_kit_rope_extend, void(fr_kit_rope_reader *, double));
FUNCTION(fr_kit_rope_slow, void(fr_kit_rope_reader *, int32_t, float, float));
FUNCTION(fr_kit_rope_linear, void(fr_kit_rope_reader *));
FUNCTION(fr_kit_rope_llama3, void(fr_kit_rope_reader *));
FUNCTION(fr_kit_yarn_gain, double(double, double));
FUNCTION(fr_kit_rope_yarn, void(fr_kit_rope_reader *));
FUNCTION(fr_kit_rope_longrope, void(fr_kit_rope_reader *));
FUNCTION(fr_kit_rope_proportional, void(fr_kit_rope_reader *, double));
FUNCTION(fr_kit_rope_divide, void(fr_kit_rope_reader *));
FUNCTION(fr_kit_rope_apply_scaling, void(fr_kit_rope_reader *, const char *));
FUNCTION(fr_kit_has_rope_scaling, int32_t(fr_graph *));
FUNCTION(fr_kit_rope_shared_section, const char *(fr_graph *));
FUNCTION(fr_kit_rope_check_section, void(fr_kit_rope_reader *));
FUNCTION(fr_kit_read_rope_from, fr_kit_rope(fr_graph *, int32_t, fr_kit_rope_source));
FUNCTION(fr_kit_read_rope, fr_kit_rope(fr_graph *, int32_t));
