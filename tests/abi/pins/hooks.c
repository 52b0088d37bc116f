#include "pins.h"

#include <ferrule/ext/drafter.h>
#include <ferrule/ext/dtypes.h>
#include <ferrule/ext/gguf.h>
#include <ferrule/ext/metadata.h>
#include <ferrule/ext/pooling.h>
#include <ferrule/ext/prompt.h>
#include <ferrule/ext/routing.h>
#include <ferrule/ext/taps.h>
#include <ferrule/ext/transform.h>

/* ext/drafter.h */
FIELD(fr_draft_target, struct_size, 0, uint32_t);
FIELD(fr_draft_target, vocabulary, 4, int32_t);
FIELD(fr_draft_target, layer_inputs, 8, const fr_value *);
FIELD(fr_draft_target, layer_count, 16, int32_t);
FIELD(fr_draft_target, embedding, 20, fr_value);
FIELD(fr_draft_target, head, 24, fr_value);
FIELD(fr_draft_target, head_input, 28, fr_value);
FIELD(fr_draft_target, begin, 32, fr_value (*)(fr_graph *, fr_value));

FIELD(fr_drafter, struct_size, 0, uint32_t);
FIELD(fr_drafter, drafts, 4, int32_t);
FIELD(fr_drafter, logits, 8, fr_value);
FIELD(fr_drafter, next_state, 12, fr_value);
FIELD(fr_drafter, token_offsets, 16, fr_value);
FIELD(fr_drafter, reserved, 20, int32_t);
FIELD(fr_drafter, propose, 24,
      int32_t (*)(const void *, const int32_t *, int32_t, int32_t, int32_t *));
FIELD(fr_drafter, data, 32, void *);
FIELD(fr_drafter, release, 40, void (*)(void *));
FIELD(fr_drafter, summary, 48, char[256]);

FIELD(fr_drafter_hook, struct_size, 0, uint32_t);
FIELD(fr_drafter_hook, reserved, 4, uint32_t);
FIELD(fr_drafter_hook, name, 8, const char *);
FIELD(fr_drafter_hook, recognises, 16, int32_t (*)(fr_graph *));
FIELD(fr_drafter_hook, build, 24, void (*)(fr_graph *, const fr_draft_target *, fr_drafter *));

/* ext/dtypes.h */
FIELD(fr_dtypes_hook, struct_size, 0, uint32_t);
FIELD(fr_dtypes_hook, reserved, 4, uint32_t);
FIELD(fr_dtypes_hook, allows, 8, int32_t (*)(fr_graph *, fr_dtype));

/* ext/gguf.h */
VALUE(FR_GGUF_KEY, 0);
VALUE(FR_GGUF_REQUIRED_KEY, 1);
VALUE(FR_GGUF_ROWS, 2);
VALUE(FR_GGUF_ELEMENTS, 3);
VALUE(FR_GGUF_IF_PRESENT, 4);
VALUE(FR_GGUF_IF_ABSENT, 5);

FIELD(fr_gguf_key, stored, 0, const char *);
FIELD(fr_gguf_key, config_key, 8, const char *);
FIELD(fr_gguf_key, source, 16, fr_gguf_source);
FIELD(fr_gguf_key, reserved, 20, int32_t);
SIZE(fr_gguf_key, 24);

VALUE(FR_GGUF_UNCHANGED, 0);
VALUE(FR_GGUF_INTERLEAVED, 1);
VALUE(FR_GGUF_RESHAPED, 2);
VALUE(FR_GGUF_PLUS_ONE, 3);
VALUE(FR_GGUF_NEGATED_EXP, 4);

FIELD(fr_gguf_tensor, stored, 0, const char *);
FIELD(fr_gguf_tensor, name, 8, const char *);
FIELD(fr_gguf_tensor, change, 16, fr_gguf_change);
FIELD(fr_gguf_tensor, reserved, 20, int32_t);
SIZE(fr_gguf_tensor, 24);

FIELD(fr_gguf_config, struct_size, 0, uint32_t);
FIELD(fr_gguf_config, reserved, 4, uint32_t);
FIELD(fr_gguf_config, set_number, 8, void (*)(const fr_gguf_config *, const char *, double));
FIELD(fr_gguf_config, set_bool, 16, void (*)(const fr_gguf_config *, const char *, int32_t));
FIELD(fr_gguf_config, set_string, 24, void (*)(const fr_gguf_config *, const char *, const char *));

FIELD(fr_gguf_hook, struct_size, 0, uint32_t);
FIELD(fr_gguf_hook, reserved, 4, uint32_t);
FIELD(fr_gguf_hook, architecture, 8, const char *);
FIELD(fr_gguf_hook, config, 16, const char *);
FIELD(fr_gguf_hook, keys, 24, const fr_gguf_key *);
FIELD(fr_gguf_hook, tensors, 32, const fr_gguf_tensor *);
FIELD(fr_gguf_hook, end_tokens, 40, const char *const *);
FIELD(fr_gguf_hook, complete, 48, void (*)(fr_graph *, const fr_gguf_config *));

VALUE(FR_GGUF_START_IF_SET, 0);
VALUE(FR_GGUF_START_BY_DEFAULT, 1);
VALUE(FR_GGUF_START_ALWAYS, 2);

FIELD(fr_gguf_tokenizer_hook, struct_size, 0, uint32_t);
FIELD(fr_gguf_tokenizer_hook, start_token, 4, fr_gguf_start);
FIELD(fr_gguf_tokenizer_hook, model, 8, const char *);
FIELD(fr_gguf_tokenizer_hook, pre, 16, const char *);
FIELD(fr_gguf_tokenizer_hook, architecture, 24, const char *);
FIELD(fr_gguf_tokenizer_hook, steps, 32, const char *);
FIELD(fr_gguf_tokenizer_hook, keep_spaces, 40, const char *const *);

/* ext/metadata.h */
FIELD(fr_group_info, struct_size, 0, uint32_t);
FIELD(fr_group_info, layer_count, 4, int32_t);
FIELD(fr_group_info, label, 8, const char *);
FIELD(fr_group_info, heads, 16, int32_t);
FIELD(fr_group_info, kv_heads, 20, int32_t);
FIELD(fr_group_info, head_size, 24, int32_t);
FIELD(fr_group_info, window, 28, int32_t);

FIELD(fr_group_override, struct_size, 0, uint32_t);
FIELD(fr_group_override, block_size, 4, int32_t);
FIELD(fr_group_override, cache_dtype, 8, fr_dtype);
FIELD(fr_group_override, split_tokens, 12, int32_t);
FIELD(fr_group_override, heads_per_task, 16, int32_t);
FIELD(fr_group_override, graph_capture, 20, fr_graph_capture);

FIELD(fr_metadata_hook, struct_size, 0, uint32_t);
FIELD(fr_metadata_hook, reserved, 4, uint32_t);
FIELD(fr_metadata_hook, override_group, 8,
      void (*)(fr_graph *, const fr_group_info *, fr_group_override *));

/* ext/pooling.h */
FIELD(fr_pooling_target, struct_size, 0, uint32_t);
FIELD(fr_pooling_target, hidden, 4, fr_value);
FIELD(fr_pooling_target, read_config, 8, int32_t (*)(fr_graph *, const char *));
FIELD(fr_pooling_target, add_weights, 16, void (*)(fr_graph *, const char *));
FIELD(fr_pooling_target, pool, 24, fr_value (*)(fr_graph *, fr_pool_function, fr_value));
FIELD(fr_pooling_target, add_prompt, 32, void (*)(fr_graph *, const char *, const char *, int32_t));

FIELD(fr_pooler, struct_size, 0, uint32_t);
FIELD(fr_pooler, embedding, 4, fr_value);
FIELD(fr_pooler, max_tokens, 8, int32_t);
FIELD(fr_pooler, cuts_start, 12, int32_t);
FIELD(fr_pooler, lowercases, 16, int32_t);
FIELD(fr_pooler, skips_prompt, 20, int32_t);
FIELD(fr_pooler, normalises, 24, int32_t);
FIELD(fr_pooler, summary, 28, char[256]);

FIELD(fr_pooling_hook, struct_size, 0, uint32_t);
FIELD(fr_pooling_hook, reserved, 4, uint32_t);
FIELD(fr_pooling_hook, name, 8, const char *);
FIELD(fr_pooling_hook, marker_file, 16, const char *);
FIELD(fr_pooling_hook, locate, 24, const char *(*)(fr_graph *, const fr_pooling_target *));
FIELD(fr_pooling_hook, build, 32, void (*)(fr_graph *, const fr_pooling_target *, fr_pooler *));

/* ext/prompt.h */
FIELD(fr_rewrite, struct_size, 0, uint32_t);
FIELD(fr_rewrite, marker, 4, int32_t);
FIELD(fr_rewrite, tokens, 8, const int32_t *);
FIELD(fr_rewrite, clips, 16, const fr_clip *const *);
FIELD(fr_rewrite, token_count, 24, int32_t);
FIELD(fr_rewrite, clip_count, 28, int32_t);
FIELD(fr_rewrite, transcribe, 32,
      fr_status (*)(fr_rewrite *, const fr_clip *, const char **, uint64_t *, fr_error *));
FIELD(fr_rewrite, encode, 40,
      fr_status (*)(fr_rewrite *, const char *, uint64_t, const int32_t **, int32_t *, fr_error *));
FIELD(fr_rewrite, append, 48, fr_status (*)(fr_rewrite *, const int32_t *, int32_t, fr_error *));

FIELD(fr_prompt_rewriter, struct_size, 0, uint32_t);
FIELD(fr_prompt_rewriter, max_clips, 4, int32_t);
FIELD(fr_prompt_rewriter, marker, 8, const char *);
FIELD(fr_prompt_rewriter, settings_prefix, 16, const char *);
FIELD(fr_prompt_rewriter, default_settings, 24, const char *);
FIELD(fr_prompt_rewriter, rewrite, 32, fr_status (*)(const void *, fr_rewrite *, fr_error *));
FIELD(fr_prompt_rewriter, data, 40, void *);
FIELD(fr_prompt_rewriter, release, 48, void (*)(void *));

FIELD(fr_prompt_hook, struct_size, 0, uint32_t);
FIELD(fr_prompt_hook, reserved, 4, uint32_t);
FIELD(fr_prompt_hook, create, 8, void (*)(fr_graph *, fr_prompt_rewriter *));

/* ext/routing.h */
FIELD(fr_routed_token, carry, 0, uint64_t);
FIELD(fr_routed_token, embedded, 8, int32_t);
FIELD(fr_routed_token, adapter, 12, int32_t);
FIELD(fr_routed_token, key, 16, int32_t);
FIELD(fr_routed_token, reserved, 20, int32_t);
SIZE(fr_routed_token, 24);

FIELD(fr_token_router, struct_size, 0, uint32_t);
FIELD(fr_token_router, reserved, 4, uint32_t);
FIELD(fr_token_router, route, 8, fr_routed_token (*)(const void *, uint64_t, int32_t));
FIELD(fr_token_router, data, 16, void *);
FIELD(fr_token_router, release, 24, void (*)(void *));

FIELD(fr_routing_hook, struct_size, 0, uint32_t);
FIELD(fr_routing_hook, reserved, 4, uint32_t);
FIELD(fr_routing_hook, create, 8, void (*)(fr_graph *, fr_token_router *));

/* ext/taps.h */
FIELD(fr_taps_hook, struct_size, 0, uint32_t);
FIELD(fr_taps_hook, reserved, 4, uint32_t);
FIELD(fr_taps_hook, layer_input, 8, fr_value (*)(fr_graph *, int32_t));

/* ext/transform.h */
VALUE(FR_MAX_RANK, 512);

FIELD(fr_product, name, 0, const char *);
FIELD(fr_product, site, 8, int32_t);
FIELD(fr_product, inputs, 12, int32_t);
FIELD(fr_product, outputs, 16, int32_t);
FIELD(fr_product, reserved, 20, int32_t);
SIZE(fr_product, 24);

FIELD(fr_delta, struct_size, 0, uint32_t);
FIELD(fr_delta, site, 4, int32_t);
FIELD(fr_delta, adapter, 8, int32_t);
FIELD(fr_delta, down, 12, fr_value);
FIELD(fr_delta, up, 16, fr_value);
FIELD(fr_delta, rank, 20, int32_t);
FIELD(fr_delta, scale, 24, float);

FIELD(fr_transform_target, struct_size, 0, uint32_t);
FIELD(fr_transform_target, product_count, 4, int32_t);
FIELD(fr_transform_target, products, 8, const fr_product *);
FIELD(fr_transform_target, attach, 16, void (*)(fr_graph *, const fr_delta *));
FIELD(fr_transform_target, ignored, 24, const char *const *);
FIELD(fr_transform_target, set_invocation, 32, void (*)(fr_graph *, const int32_t *, int32_t));
FIELD(fr_transform_target, adapter_count, 40, int32_t);
FIELD(fr_transform_target, layer_count, 44, int32_t);
FIELD(fr_transform_target, layer_inputs, 48, const fr_value *);
FIELD(fr_transform_target, routings, 56, const fr_value *);
FIELD(fr_transform_target, add_stream, 64, void (*)(fr_graph *));
FIELD(fr_transform_target, share, 72, void (*)(fr_graph *, fr_value));
FIELD(fr_transform_target, cross, 80, int32_t (*)(fr_graph *, fr_value));

FIELD(fr_transform_hook, struct_size, 0, uint32_t);
FIELD(fr_transform_hook, reserved, 4, uint32_t);
FIELD(fr_transform_hook, name, 8, const char *);
FIELD(fr_transform_hook, apply, 16, void (*)(fr_graph *, const fr_transform_target *));
FIELD(fr_transform_hook, load, 24, void (*)(fr_graph *, const fr_transform_target *));
FIELD(fr_transform_hook, config_file, 32, const char *);
FIELD(fr_transform_hook, weights_file, 40, const char *);
