/* A host as one was written for ABI 1.0. It passes every struct, and prints what comes back.
 *
 *     host PLUGIN DECODER CACHE_GROUPS ADAPTER ENCODER ENCODER.gguf */
#include <ferrule/host.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { VOCABULARY = 30, WIDTH = 32, PROMPT = 9, MOST_GROUPS = 8, CLIP_MARKER = 29 };

static const int32_t plain[PROMPT] = {3, 14, 15, 9, 2, 6, 5, 11, 8};
static const int32_t switched[PROMPT] = {3, 14, 15, 7, 2, 6, 5, 11, 8};
static fr_error error;

static void check(fr_status status) {
    if (status != FR_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        _Exit(1);
    }
}

static void show_reals(const char *name, const float *values, int32_t count) {
    printf("%s:", name);
    for (int32_t i = 0; i < count; i++) {
        printf(" %.5f", (double)values[i]);
    }
    printf("\n");
}

static void show_integers(const char *name, const int32_t *values, int32_t count) {
    printf("%s:", name);
    for (int32_t i = 0; i < count; i++) {
        printf(" %d", values[i]);
    }
    printf("\n");
}

static fr_model *open_model(fr_runtime *runtime, const char *path, const char *json) {
    fr_buffer options = {0};
    fr_model *model = NULL;
    check(fr_msgpack_from_json(json, &options, &error));
    check(fr_model_open(runtime, path, &options, &model, &error));
    fr_buffer_free(&options);
    return model;
}

static void allocate_cache(fr_model *model, int32_t groups) {
    const int32_t arenas[MOST_GROUPS] = {0, 1, 2, 3, 4, 5, 6, 7};
    const int32_t counts[MOST_GROUPS] = {2, 2, 2, 2, 2, 2, 2, 2};
    const int32_t sizes[MOST_GROUPS] = {16, 16, 16, 16, 16, 16, 16, 16};
    fr_cache_layout layout = {FR_SIZED(fr_cache_layout), groups, counts, arenas, sizes};
    check(fr_model_load(model, &error));
    check(fr_model_allocate_cache(model, &layout, &error));
}

/* Runs a prompt in two chunks, each group in its block 1, and samples its last two rows. */
static void take_steps(fr_model *model, const int32_t *prompt, const char *adapter) {
    const int32_t table[] = {1, 1};
    const int32_t *tables[MOST_GROUPS] = {table, table, table, table, table, table, table, table};
    const int32_t widths[MOST_GROUPS] = {2, 2, 2, 2, 2, 2, 2, 2};
    fr_adapter_choice choice = {FR_SIZED(fr_adapter_choice)};
    if (adapter) {
        check(fr_model_choose_adapter(model, adapter, prompt, PROMPT, 2, &choice, &error));
    }
    int32_t start = 0;
    int32_t count = 5;
    uint64_t carry = 0;
    fr_batch batch = {FR_SIZED(fr_batch),
                      .sequence_count = 1,
                      .tokens = prompt,
                      .starts = &start,
                      .counts = &count,
                      .outputs = (const int32_t[]){2},
                      .block_tables = tables,
                      .table_widths = widths,
                      .carries = &carry,
                      .adapters = &choice.adapter,
                      .adapter_starts = &choice.start};
    fr_step *step = NULL;
    check(fr_step_forward(model, &batch, &step, &error));
    fr_step_release(step);
    check(fr_model_route_tokens(model, &carry, prompt, count, NULL, &error));
    batch.tokens += count;
    start = count;
    count = PROMPT - start;
    check(fr_step_forward(model, &batch, &step, &error));

    fr_sampling sampling = {FR_SIZED(fr_sampling)};
    check(fr_model_default_sampling(model, &sampling, &error));
    sampling.seed = 11;
    const fr_sample_row rows[] = {
        {.flags = FR_ROW_LOGPROBS | FR_ROW_SCORE, .token = prompt[PROMPT - 1]},
        {&sampling, (const uint32_t[]){0x0FFFFF00}, prompt, PROMPT, PROMPT, FR_ROW_LOGPROBS,
         .top_logprobs = 3}};

    fr_step_result result = {FR_SIZED(fr_step_result)};
    check(fr_step_sample(step, rows, sizeof *rows, &error));
    check(fr_step_wait(step, &result, &error));
    int32_t history[PROMPT + 1];
    memcpy(history, prompt, sizeof plain);
    history[PROMPT] = result.tokens[1];
    fr_draft_row wanted = {history, PROMPT + 1, .wanted = 2};
    check(fr_step_draft(step, &batch, &wanted, sizeof wanted, &error));
    check(fr_step_wait(step, &result, &error));

    float values[PROMPT * WIDTH];
    show_integers("sampled", result.tokens, result.row_count);
    show_reals("logprobs", result.logprobs, result.row_count);
    show_integers("ranks", result.ranks, result.row_count);
    show_integers("likeliest", result.top_tokens + FR_MAX_TOP_LOGPROBS, 3);
    show_integers("drafts", result.drafts, result.draft_counts[0]);
    check(fr_step_read_logits(step, 1, 1, values, &error));
    show_reals("logits", values, 8);
    check(fr_step_read_tap(step, 0, values, &error));
    show_reals("tap", values, 8);
    fr_step_release(step);
}

static void change_a_weight(fr_model *model) {
    const float values[] = {2, 0, -1, 0, 0.5F, 0, 1, 0};
    const fr_tensor tensor = {FR_SIZED(fr_tensor), 1, "skip", "F32", values, (const int64_t[]){4},
                              (const int64_t[]){2}};
    check(fr_model_sleep(model, 1, &error));
    check(fr_model_wake(model, FR_WAKE_ALL, &error));
    check(fr_model_update_weights(model, &(const fr_tensor *){&tensor}, 1, &error));
}

static void generate(fr_model *model) {
    fr_sampling sampling = {FR_SIZED(fr_sampling),
                            .temperature = 1.5F,
                            .seed = 5,
                            .top_k = 12,
                            .top_p = 0.95F,
                            .min_p = 0.01F,
                            .repetition_penalty = 1.3F,
                            .frequency_penalty = 0.4F,
                            .presence_penalty = 0.2F,
                            .bias_count = 1,
                            .bias_tokens = &plain[1],
                            .bias_values = (const float[]){1.5F}};
    const fr_request request = {FR_SIZED(fr_request), FR_REQUEST_LOGPROBS,   "frozen",         6,
                                .max_tokens = 8,      .sampling = &sampling, .top_logprobs = 1};
    fr_engine *engine = NULL;
    fr_event *event = NULL;
    uint64_t id = 0;
    check(fr_engine_create(model, NULL, &engine, &error));
    check(fr_engine_submit(engine, &(const fr_request *){&request}, 1, &id, &error));
    check(fr_engine_poll(engine, id, FR_WAIT_FOREVER, &event, &error));
    show_integers("generated", event->tokens, event->token_count);
    show_reals("their logprobs", event->logprobs->logprobs, event->logprobs->count);
    printf("text: %s %d %d\n", event->text, event->finish_reason, event->prompt_tokens);
    fr_event_free(event);
    fr_engine_destroy(engine);
}

static fr_status recognise(void *data, const fr_clip *speech, const char **text, uint64_t *size,
                           fr_error *unused) {
    (void)unused;
    *text = data;
    *size = (uint64_t)speech->frames * (uint64_t)speech->channels;
    return FR_OK;
}

static void rewrite(fr_model *model) {
    char heard[] = "spoken";
    const fr_clip clip = {FR_SIZED(fr_clip), 8000, (const float[4]){0}, 2, 2};
    fr_prompt prompt = {FR_SIZED(fr_prompt),       1, (const int32_t[]){CLIP_MARKER},
                        &(const fr_clip *){&clip}, 1, .recogniser = recognise,
                        .recogniser_data = heard};
    fr_buffer tokens = {0};
    check(fr_model_rewrite_prompt(model, &prompt, &tokens, &error));
    show_integers("rewritten", tokens.data, (int32_t)(tokens.size / sizeof(int32_t)));
    fr_buffer_free(&tokens);
}

static void embed(fr_runtime *runtime, const char *path, const char *prompt_name) {
    float vectors[2 * 4];
    int32_t counts[2];
    uint8_t truncated[2];
    fr_embed_request request = {FR_SIZED(fr_embed_request), 2,
                                "cablongerthanthecontext",  (const uint64_t[]){3, 23},
                                .prompt_name = prompt_name, .dimensions = 4,
                                .vectors = vectors,         .token_counts = counts,
                                .truncated = truncated};
    fr_model *model = open_model(runtime, path, "{\"device\": \"cpu\"}");
    fr_embedder *embedder = NULL;
    check(fr_embedder_create(model, &embedder, &error));
    check(fr_embedder_run(embedder, &request, &error));
    show_reals("vectors", vectors, 2 * 4);
    printf("tokens: %d %d %d %d\n", counts[0], counts[1], truncated[0], truncated[1]);
    fr_embedder_destroy(embedder);
    fr_model_close(model);
}

int main(int count, char **words) {
    if (count != 7) {
        return 2;
    }
    char json[4096];
    fr_buffer options = {0};
    fr_runtime *runtime = NULL;
    (void)snprintf(json, sizeof json, "{\"plugins\": [\"%s\"]}", words[1]);
    check(fr_msgpack_from_json(json, &options, &error));
    check(fr_runtime_create(FR_ABI_VERSION, &options, &runtime, &error));
    fr_buffer_free(&options);

    fr_model *model = open_model(runtime, words[2],
                                 "{\"device\": \"cpu\", \"taps\": [1], \"draft\": \"frozen\", "
                                 "\"draft_tokens\": 2}");
    allocate_cache(model, (int32_t)strtol(words[3], NULL, 10));
    check(fr_model_load_adapter(model, "loaded", words[4], &error));
    take_steps(model, plain, NULL);
    take_steps(model, switched, NULL);
    take_steps(model, plain, "loaded");
    change_a_weight(model);
    take_steps(model, plain, NULL);
    generate(model);
    rewrite(model);
    fr_model_close(model);

    embed(runtime, words[5], "opening");
    embed(runtime, words[6], NULL);
    fr_runtime_destroy(runtime);
    return 0;
}
