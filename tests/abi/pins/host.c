#include "pins.h"

#include <ferrule/base.h>
#include <ferrule/clip.h>
#include <ferrule/host/adapter.h>
#include <ferrule/host/buffer.h>
#include <ferrule/host/embedder.h>
#include <ferrule/host/engine.h>
#include <ferrule/host/lifecycle.h>
#include <ferrule/host/model.h>
#include <ferrule/host/prompt.h>
#include <ferrule/host/sampling.h>
#include <ferrule/host/step.h>
#include <ferrule/host/text.h>

/* base.h */
VALUE(FR_ABI_MAJOR, 1);
VALUE(FR_OK, 0);
VALUE(FR_INVALID_ARGUMENT, 1);
VALUE(FR_NOT_FOUND, 2);
VALUE(FR_BAD_FILE, 3);
VALUE(FR_UNSUPPORTED, 4);
VALUE(FR_OUT_OF_MEMORY, 5);
VALUE(FR_DEVICE_ERROR, 6);
VALUE(FR_WRONG_STATE, 7);
VALUE(FR_BUSY, 8);
VALUE(FR_TIMEOUT, 9);
VALUE(FR_PLUGIN_ERROR, 10);
VALUE(FR_NUMERIC_ERROR, 11);

FIELD(fr_error, status, 0, fr_status);
FIELD(fr_error, message, 4, char[2044]);
SIZE(fr_error, 2048);

VALUE(FR_DTYPE_DEFAULT, 0);
VALUE(FR_FLOAT32, 1);
VALUE(FR_FLOAT16, 2);
VALUE(FR_BFLOAT16, 3);

/* clip.h */
VALUE(FR_MIN_CLIP_RATE, 1000);

FIELD(fr_clip, struct_size, 0, uint32_t);
FIELD(fr_clip, rate, 4, int32_t);
FIELD(fr_clip, samples, 8, const float *);
FIELD(fr_clip, frames, 16, int64_t);
FIELD(fr_clip, channels, 24, int32_t);
FIELD(fr_clip, reserved, 28, int32_t);

/* host/adapter.h */
FUNCTION(fr_model_load_adapter, fr_status(fr_model *, const char *, const char *, fr_error *));
FUNCTION(fr_model_unload_adapter, fr_status(fr_model *, const char *, fr_error *));

FIELD(fr_adapter_choice, struct_size, 0, uint32_t);
FIELD(fr_adapter_choice, adapter, 4, int32_t);
FIELD(fr_adapter_choice, start, 8, int32_t);
FIELD(fr_adapter_choice, reserved, 12, int32_t);
FIELD(fr_adapter_choice, cache_key, 16, uint64_t[2]);

VALUE(FR_FIND_START, -1);
FUNCTION(fr_model_choose_adapter, fr_status(fr_model *, const char *, const int32_t *, int32_t,
                                            int32_t, fr_adapter_choice *, fr_error *));
FUNCTION(fr_model_route_tokens,
         fr_status(const fr_model *, uint64_t *, const int32_t *, int32_t, int32_t *, fr_error *));

/* host/buffer.h */
FIELD(fr_buffer, data, 0, void *);
FIELD(fr_buffer, size, 8, uint64_t);
SIZE(fr_buffer, 16);

FUNCTION(fr_buffer_free, void(fr_buffer *));
FUNCTION(fr_msgpack_from_json, fr_status(const char *, fr_buffer *, fr_error *));
FUNCTION(fr_msgpack_to_json, fr_status(const fr_buffer *, fr_buffer *, fr_error *));

/* host/embedder.h */
FUNCTION(fr_embedder_create, fr_status(fr_model *, fr_embedder **, fr_error *));

FIELD(fr_embed_request, struct_size, 0, uint32_t);
FIELD(fr_embed_request, count, 4, int32_t);
FIELD(fr_embed_request, texts, 8, const char *);
FIELD(fr_embed_request, ends, 16, const uint64_t *);
FIELD(fr_embed_request, prompt, 24, const char *);
FIELD(fr_embed_request, prompt_name, 32, const char *);
FIELD(fr_embed_request, dimensions, 40, int32_t);
FIELD(fr_embed_request, reserved, 44, int32_t);
FIELD(fr_embed_request, vectors, 48, float *);
FIELD(fr_embed_request, token_counts, 56, int32_t *);
FIELD(fr_embed_request, truncated, 64, uint8_t *);

FUNCTION(fr_embedder_run, fr_status(fr_embedder *, const fr_embed_request *, fr_error *));
FUNCTION(fr_embedder_destroy, void(fr_embedder *));

/* host/engine.h */
FUNCTION(fr_engine_create, fr_status(fr_model *, const fr_buffer *, fr_engine **, fr_error *));
VALUE(FR_REQUEST_IGNORE_EOS, 1);
VALUE(FR_REQUEST_NO_TEXT, 2);
VALUE(FR_REQUEST_LOGPROBS, 4);
VALUE(FR_REQUEST_PROMPT_LOGPROBS, 8);
VALUE(FR_REQUEST_PROMPT_ONLY, 16);
VALUE(FR_REQUEST_STREAM, 32);
VALUE(FR_REQUEST_ADAPTER_START, 64);

FIELD(fr_request, struct_size, 0, uint32_t);
FIELD(fr_request, flags, 4, uint32_t);
FIELD(fr_request, text, 8, const char *);
FIELD(fr_request, text_size, 16, uint64_t);
FIELD(fr_request, tokens, 24, const int32_t *);
FIELD(fr_request, token_count, 32, int32_t);
FIELD(fr_request, max_tokens, 36, int32_t);
FIELD(fr_request, sampling, 40, const fr_sampling *);
FIELD(fr_request, stop_tokens, 48, const int32_t *);
FIELD(fr_request, stop_strings, 56, const char *const *);
FIELD(fr_request, stop_token_count, 64, int32_t);
FIELD(fr_request, stop_string_count, 68, int32_t);
FIELD(fr_request, top_logprobs, 72, int32_t);
FIELD(fr_request, prompt_top_logprobs, 76, int32_t);
FIELD(fr_request, logits, 80, float *);
FIELD(fr_request, logits_start, 88, int32_t);
FIELD(fr_request, logits_rows, 92, int32_t);
FIELD(fr_request, adapter, 96, const char *);
FIELD(fr_request, adapter_start, 104, int32_t);
FIELD(fr_request, reserved, 108, int32_t);
FIELD(fr_request, bitmask, 112, const uint32_t *);

FUNCTION(fr_engine_submit,
         fr_status(fr_engine *, const fr_request *const *, int32_t, uint64_t *, fr_error *));
VALUE(FR_UNFINISHED, 0);
VALUE(FR_FINISH_STOP, 1);
VALUE(FR_FINISH_LENGTH, 2);
VALUE(FR_FINISH_CANCELLED, 3);
VALUE(FR_FINISH_ERROR, 4);

FIELD(fr_logprobs, struct_size, 0, uint32_t);
FIELD(fr_logprobs, count, 4, int32_t);
FIELD(fr_logprobs, tokens, 8, const int32_t *);
FIELD(fr_logprobs, logprobs, 16, const float *);
FIELD(fr_logprobs, ranks, 24, const int32_t *);
FIELD(fr_logprobs, top_tokens, 32, const int32_t *);
FIELD(fr_logprobs, top_logprobs, 40, const float *);
FIELD(fr_logprobs, top_count, 48, int32_t);
FIELD(fr_logprobs, reserved, 52, int32_t);

FIELD(fr_event, struct_size, 0, uint32_t);
FIELD(fr_event, finish_reason, 4, int32_t);
FIELD(fr_event, request, 8, uint64_t);
FIELD(fr_event, tokens, 16, const int32_t *);
FIELD(fr_event, text, 24, const char *);
FIELD(fr_event, text_size, 32, uint64_t);
FIELD(fr_event, logprobs, 40, const fr_logprobs *);
FIELD(fr_event, prompt_logprobs, 48, const fr_logprobs *);
FIELD(fr_event, error, 56, const fr_error *);
FIELD(fr_event, token_count, 64, int32_t);
FIELD(fr_event, prompt_tokens, 68, int32_t);
FIELD(fr_event, cached_tokens, 72, int32_t);
FIELD(fr_event, preemptions, 76, int32_t);
FIELD(fr_event, accepted_drafts, 80, int32_t);
FIELD(fr_event, reserved, 84, int32_t);

VALUE(FR_ANY_REQUEST, 0);
VALUE(FR_WAIT_FOREVER, -1);
FUNCTION(fr_engine_poll, fr_status(fr_engine *, uint64_t, int32_t, fr_event **, fr_error *));
FUNCTION(fr_event_free, void(fr_event *));
FUNCTION(fr_engine_set_bitmasks,
         fr_status(fr_engine *, const uint64_t *, const uint32_t *const *, int32_t, fr_error *));
FUNCTION(fr_engine_cancel, fr_status(fr_engine *, uint64_t, fr_error *));
FUNCTION(fr_engine_reset_prefix_cache, fr_status(fr_engine *, fr_error *));
FUNCTION(fr_engine_load_adapter, fr_status(fr_engine *, const char *, const char *, fr_error *));
FUNCTION(fr_engine_unload_adapter, fr_status(fr_engine *, const char *, fr_error *));
FUNCTION(fr_engine_statistics, fr_status(fr_engine *, fr_buffer *, fr_error *));
FUNCTION(fr_engine_destroy, void(fr_engine *));

/* host/lifecycle.h */
FUNCTION(fr_model_sleep, fr_status(fr_model *, int32_t, fr_error *));
VALUE(FR_WAKE_WEIGHTS, 1);
VALUE(FR_WAKE_CACHE, 2);
VALUE(FR_WAKE_ALL, 3);
FUNCTION(fr_model_wake, fr_status(fr_model *, uint32_t, fr_error *));

FIELD(fr_tensor, struct_size, 0, uint32_t);
FIELD(fr_tensor, rank, 4, int32_t);
FIELD(fr_tensor, name, 8, const char *);
FIELD(fr_tensor, type, 16, const char *);
FIELD(fr_tensor, data, 24, const void *);
FIELD(fr_tensor, shape, 32, const int64_t *);
FIELD(fr_tensor, strides, 40, const int64_t *);
FIELD(fr_tensor, on_device, 48, int32_t);
FIELD(fr_tensor, reserved, 52, int32_t);
FIELD(fr_tensor, stream, 56, void *);

FUNCTION(fr_model_update_weights,
         fr_status(fr_model *, const fr_tensor *const *, int32_t, fr_error *));
FUNCTION(fr_model_reload, fr_status(fr_model *, const char *, fr_error *));
VALUE(FR_WAIT_FOR_REQUESTS, 0);
VALUE(FR_ABORT_REQUESTS, 1);
FUNCTION(fr_engine_sleep, fr_status(fr_engine *, int32_t, int32_t, fr_error *));
FUNCTION(fr_engine_wake, fr_status(fr_engine *, uint32_t, fr_error *));
FUNCTION(fr_engine_update_weights,
         fr_status(fr_engine *, const fr_tensor *const *, int32_t, int32_t, fr_error *));
FUNCTION(fr_engine_reload, fr_status(fr_engine *, const char *, int32_t, fr_error *));

/* host/model.h */
FUNCTION(fr_abi_version, uint32_t(void));
FUNCTION(fr_runtime_create, fr_status(uint32_t, const fr_buffer *, fr_runtime **, fr_error *));
FUNCTION(fr_runtime_describe, fr_status(const fr_runtime *, fr_buffer *, fr_error *));
FUNCTION(fr_runtime_destroy, void(fr_runtime *));
FUNCTION(fr_runtime_read_gguf,
         fr_status(const fr_runtime *, const char *, const char *, fr_buffer *, fr_error *));
FUNCTION(fr_model_open,
         fr_status(fr_runtime *, const char *, const fr_buffer *, fr_model **, fr_error *));
FUNCTION(fr_model_describe, fr_status(const fr_model *, fr_buffer *, fr_error *));
FUNCTION(fr_model_check_prompt, fr_status(const fr_model *, const int32_t *, int32_t, fr_error *));
FUNCTION(fr_model_load, fr_status(fr_model *, fr_error *));
FUNCTION(fr_model_cache_budget, fr_status(fr_model *, uint64_t *, fr_error *));

FIELD(fr_cache_layout, struct_size, 0, uint32_t);
FIELD(fr_cache_layout, arena_count, 4, int32_t);
FIELD(fr_cache_layout, block_counts, 8, const int32_t *);
FIELD(fr_cache_layout, arenas, 16, const int32_t *);
FIELD(fr_cache_layout, block_sizes, 24, const int32_t *);

FUNCTION(fr_model_allocate_cache, fr_status(fr_model *, const fr_cache_layout *, fr_error *));
FUNCTION(fr_model_warm_up, fr_status(fr_model *, fr_error *));
FUNCTION(fr_model_measure_bandwidth, fr_status(fr_model *, double *, fr_error *));
FUNCTION(fr_model_statistics, fr_status(const fr_model *, fr_buffer *, fr_error *));
FUNCTION(fr_model_close, void(fr_model *));

/* host/prompt.h */
FIELD(fr_prompt, struct_size, 0, uint32_t);
FIELD(fr_prompt, token_count, 4, int32_t);
FIELD(fr_prompt, tokens, 8, const int32_t *);
FIELD(fr_prompt, clips, 16, const fr_clip *const *);
FIELD(fr_prompt, clip_count, 24, int32_t);
FIELD(fr_prompt, reserved, 28, int32_t);
FIELD(fr_prompt, recogniser, 32, fr_recogniser);
FIELD(fr_prompt, recogniser_data, 40, void *);

FUNCTION(fr_model_rewrite_prompt,
         fr_status(fr_model *, const fr_prompt *, fr_buffer *, fr_error *));

/* host/sampling.h */
VALUE(FR_MAX_TOP_LOGPROBS, 32);
VALUE(FR_MIN_P_FIRST, 1);

FIELD(fr_sampling, struct_size, 0, uint32_t);
FIELD(fr_sampling, temperature, 4, float);
FIELD(fr_sampling, seed, 8, uint64_t);
FIELD(fr_sampling, top_k, 16, int32_t);
FIELD(fr_sampling, top_p, 20, float);
FIELD(fr_sampling, min_p, 24, float);
FIELD(fr_sampling, repetition_penalty, 28, float);
FIELD(fr_sampling, frequency_penalty, 32, float);
FIELD(fr_sampling, presence_penalty, 36, float);
FIELD(fr_sampling, flags, 40, uint32_t);
FIELD(fr_sampling, bias_count, 44, int32_t);
FIELD(fr_sampling, bias_tokens, 48, const int32_t *);
FIELD(fr_sampling, bias_values, 56, const float *);

FUNCTION(fr_model_default_sampling, fr_status(const fr_model *, fr_sampling *, fr_error *));
FUNCTION(fr_model_check_sampling, fr_status(const fr_model *, const fr_sampling *, fr_error *));

/* host/step.h */
VALUE(FR_NO_TOKEN, -1);
VALUE(FR_PREVIOUS_TOKEN(1), -3);

FIELD(fr_batch, struct_size, 0, uint32_t);
FIELD(fr_batch, sequence_count, 4, int32_t);
FIELD(fr_batch, tokens, 8, const int32_t *);
FIELD(fr_batch, starts, 16, const int32_t *);
FIELD(fr_batch, counts, 24, const int32_t *);
FIELD(fr_batch, outputs, 32, const int32_t *);
FIELD(fr_batch, block_tables, 40, const int32_t *const *);
FIELD(fr_batch, table_widths, 48, const int32_t *);
FIELD(fr_batch, table_rows, 56, const int32_t *);
FIELD(fr_batch, carries, 64, const uint64_t *);
FIELD(fr_batch, adapters, 72, const int32_t *);
FIELD(fr_batch, adapter_starts, 80, const int32_t *);
FIELD(fr_batch, snapshot_counts, 88, const int32_t *);
FIELD(fr_batch, snapshot_ends, 96, const int32_t *);
FIELD(fr_batch, pool_starts, 104, const int32_t *);

FUNCTION(fr_step_forward, fr_status(fr_model *, const fr_batch *, fr_step **, fr_error *));
VALUE(FR_ROW_LOGPROBS, 1);
VALUE(FR_ROW_SCORE, 2);

FIELD(fr_sample_row, sampling, 0, const fr_sampling *);
FIELD(fr_sample_row, bitmask, 8, const uint32_t *);
FIELD(fr_sample_row, history, 16, const int32_t *);
FIELD(fr_sample_row, history_length, 24, int32_t);
FIELD(fr_sample_row, prompt_length, 28, int32_t);
FIELD(fr_sample_row, flags, 32, uint32_t);
FIELD(fr_sample_row, token, 36, int32_t);
FIELD(fr_sample_row, top_logprobs, 40, int32_t);
FIELD(fr_sample_row, reserved, 44, int32_t);

FUNCTION(fr_step_sample, fr_status(fr_step *, const fr_sample_row *, uint32_t, fr_error *));
VALUE(FR_MAX_DRAFTS, 16);

FIELD(fr_draft_row, history, 0, const int32_t *);
FIELD(fr_draft_row, history_length, 8, int32_t);
FIELD(fr_draft_row, verified, 12, int32_t);
FIELD(fr_draft_row, wanted, 16, int32_t);
FIELD(fr_draft_row, reserved, 20, int32_t);

FUNCTION(fr_step_draft,
         fr_status(fr_step *, const fr_batch *, const fr_draft_row *, uint32_t, fr_error *));

FIELD(fr_step_result, struct_size, 0, uint32_t);
FIELD(fr_step_result, row_count, 4, int32_t);
FIELD(fr_step_result, tokens, 8, const int32_t *);
FIELD(fr_step_result, logprobs, 16, const float *);
FIELD(fr_step_result, ranks, 24, const int32_t *);
FIELD(fr_step_result, top_tokens, 32, const int32_t *);
FIELD(fr_step_result, top_logprobs, 40, const float *);
FIELD(fr_step_result, draft_counts, 48, const int32_t *);
FIELD(fr_step_result, drafts, 56, const int32_t *);
FIELD(fr_step_result, embeddings, 64, const float *);

FUNCTION(fr_step_wait, fr_status(fr_step *, fr_step_result *, fr_error *));
FUNCTION(fr_step_read_logits, fr_status(fr_step *, int32_t, int32_t, float *, fr_error *));
FUNCTION(fr_step_read_tap, fr_status(fr_step *, int32_t, float *, fr_error *));
FUNCTION(fr_step_read_draft_logits, fr_status(fr_step *, int32_t, float *, fr_error *));
FUNCTION(fr_step_release, void(fr_step *));
FUNCTION(fr_cache_copy_blocks,
         fr_status(fr_model *, int32_t, const int32_t *, const int32_t *, int32_t, fr_error *));

/* host/text.h */
FUNCTION(fr_tokenizer_open, fr_status(const char *, fr_tokenizer **, fr_error *));
FUNCTION(fr_tokenizer_close, void(fr_tokenizer *));
FUNCTION(fr_model_tokenizer, fr_status(fr_model *, const fr_tokenizer **, fr_error *));
VALUE(FR_ENCODE_BARE, 1);
FUNCTION(fr_tokenizer_encode, fr_status(const fr_tokenizer *, const char *, uint64_t, uint32_t,
                                        fr_buffer *, fr_error *));
VALUE(FR_DECODE_KEEP_SPECIAL, 1);
FUNCTION(fr_tokenizer_decode, fr_status(const fr_tokenizer *, const int32_t *, uint64_t, uint32_t,
                                        fr_buffer *, fr_error *));
FUNCTION(fr_tokenizer_list_tokens,
         fr_status(const fr_tokenizer *, fr_buffer *, fr_buffer *, fr_buffer *, fr_error *));
FUNCTION(fr_detokenizer_create, fr_status(const fr_tokenizer *, const int32_t *, uint64_t, uint32_t,
                                          fr_detokenizer **, fr_error *));
FUNCTION(fr_detokenizer_push,
         fr_status(fr_detokenizer *, int32_t, const char **, uint64_t *, fr_error *));
FUNCTION(fr_detokenizer_finish, fr_status(fr_detokenizer *, const char **, uint64_t *, fr_error *));
FUNCTION(fr_detokenizer_destroy, void(fr_detokenizer *));
