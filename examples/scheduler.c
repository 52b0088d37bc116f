/* A host with its own scheduler, on the step API. It continues each prompt greedily. Sequences join
 * and leave the batch as blocks allow, and a long prompt runs in chunks beside the others' decodes.
 *
 *     cc scheduler.c $(pkg-config --cflags --libs ferrule json-c) -o scheduler
 *     ./scheduler "$(ferrule download HuggingFaceTB/SmolLM2-135M-Instruct)" "One, two," "Roses are"
 */
#include <ferrule/host.h>
#include <ferrule/kit/error.h>
#include <json-c/json.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Small, so that a few prompts already have to wait, and to be cut into chunks. */
enum { NEW_TOKENS = 16, STEP_TOKENS = 24, MAX_RUNNING = 3, MAX_GROUPS = 16 };
enum { BLOCK_SIZE = 16, BLOCKS = 8, MAX_LENGTH = BLOCKS * BLOCK_SIZE };

typedef struct sequence {
    int32_t tokens[MAX_LENGTH]; /* the prompt, and then the reply */
    int32_t prompt_length;
    int32_t length;
    int32_t computed; /* how many of the tokens are in the cache */
    int32_t blocks[BLOCKS];
    int32_t block_count;
    bool finished;
} sequence;

typedef struct scheduler {
    fr_model *model;
    json_object *description;
    int32_t group_count;
    int32_t free_blocks[BLOCKS];
    int32_t free_count;
    sequence *running[MAX_RUNNING];
    int32_t running_count;
} scheduler;

static fr_status describe(scheduler *s, fr_error *error) {
    fr_buffer msgpack = {0};
    fr_buffer json = {0};
    FR_TRY(fr_model_describe(s->model, &msgpack, error));
    fr_status status = fr_msgpack_to_json(&msgpack, &json, error);
    fr_buffer_free(&msgpack);
    FR_TRY(status);
    s->description = json_tokener_parse(json.data);
    fr_buffer_free(&json);
    return s->description ? FR_OK : FR_FAIL_MEMORY(error);
}

/* Each cache group gets an arena of the same blocks, so that one table serves them all. */
static fr_status allocate_cache(scheduler *s, fr_error *error) {
    json_object *groups = json_object_object_get(s->description, "cache_groups");
    int32_t arenas[MAX_GROUPS];
    int32_t block_counts[MAX_GROUPS];
    int32_t block_sizes[MAX_GROUPS];
    s->group_count = (int32_t)json_object_array_length(groups);
    for (int32_t i = 0; i < s->group_count; i++) {
        json_object *group = json_object_array_get_idx(groups, (size_t)i);
        if (i == MAX_GROUPS || json_object_get_int(json_object_object_get(group, "state_bytes"))) {
            return FR_FAIL(error, FR_UNSUPPORTED,
                           "this host takes up to %d cache groups, and no recurrent one",
                           MAX_GROUPS);
        }
        arenas[i] = i;
        block_counts[i] = 1 + BLOCKS; /* block 0 is the null block */
        block_sizes[i] = BLOCK_SIZE;
    }
    for (s->free_count = 0; s->free_count < BLOCKS; s->free_count++) {
        s->free_blocks[s->free_count] = 1 + s->free_count;
    }
    fr_cache_layout layout = {FR_SIZED(fr_cache_layout), .arena_count = s->group_count,
                              .block_counts = block_counts, .arenas = arenas,
                              .block_sizes = block_sizes};
    return fr_model_allocate_cache(s->model, &layout, error);
}

/* A sequence takes all the blocks that it can come to need, so none is ever preempted. */
static bool admit(scheduler *s, sequence *next) {
    int32_t needed = (next->prompt_length + NEW_TOKENS + BLOCK_SIZE - 1) / BLOCK_SIZE;
    if (s->running_count == MAX_RUNNING || needed > s->free_count) {
        return false;
    }
    while (next->block_count < needed) {
        next->blocks[next->block_count++] = s->free_blocks[--s->free_count];
    }
    s->running[s->running_count++] = next;
    return true;
}

static void retire_finished(scheduler *s) {
    int32_t kept = 0;
    for (int32_t i = 0; i < s->running_count; i++) {
        sequence *each = s->running[i];
        if (!each->finished) {
            s->running[kept++] = each;
        }
        while (each->finished && each->block_count > 0) {
            s->free_blocks[s->free_count++] = each->blocks[--each->block_count];
        }
    }
    s->running_count = kept;
}

static fr_status append(const scheduler *s, sequence *to, int32_t token, fr_error *error) {
    if (token == FR_NO_TOKEN) {
        return FR_FAIL(error, FR_NUMERIC_ERROR, "the logits are NaN");
    }
    json_object *ends = json_object_object_get(s->description, "end_tokens");
    for (size_t i = 0; i < json_object_array_length(ends); i++) {
        to->finished |= token == json_object_get_int(json_object_array_get_idx(ends, i));
    }
    if (!to->finished) {
        to->tokens[to->length++] = token;
        to->finished = to->length == to->prompt_length + NEW_TOKENS;
    }
    return FR_OK;
}

static fr_status run_batch(const scheduler *s, const fr_batch *batch, fr_error *error) {
    fr_step *step;
    fr_step_result result = {FR_SIZED(fr_step_result)};
    FR_TRY(fr_step_forward(s->model, batch, &step, error));
    fr_status status = fr_step_sample(step, NULL, 0, error); /* no settings, so greedy */
    if (status == FR_OK) {
        status = fr_step_wait(step, &result, error);
    }
    for (int32_t i = 0, row = 0; i < batch->sequence_count && status == FR_OK; i++) {
        s->running[i]->computed += batch->counts[i];
        if (batch->outputs[i]) {
            status = append(s, s->running[i], result.tokens[row++], error);
        }
    }
    fr_step_release(step);
    return status;
}

/* The oldest sequences come first, so those that decode never wait for a newer one's prompt. */
static fr_status take_step(const scheduler *s, fr_error *error) {
    int32_t tokens[STEP_TOKENS];
    int32_t starts[MAX_RUNNING];
    int32_t counts[MAX_RUNNING];
    int32_t outputs[MAX_RUNNING];
    int32_t table[MAX_RUNNING * BLOCKS];
    int32_t n = 0;
    for (int32_t used = 0; n < s->running_count && used < STEP_TOKENS; used += counts[n++]) {
        const sequence *each = s->running[n];
        int32_t left = each->length - each->computed;
        starts[n] = each->computed;
        counts[n] = left < STEP_TOKENS - used ? left : STEP_TOKENS - used;
        outputs[n] = counts[n] == left; /* a chunk in mid-prompt needs no logits */
        memcpy(tokens + used, each->tokens + starts[n], (size_t)counts[n] * sizeof *tokens);
        memcpy(table + (size_t)n * BLOCKS, each->blocks, sizeof each->blocks);
    }
    const int32_t *tables[MAX_GROUPS];
    int32_t widths[MAX_GROUPS];
    for (int32_t i = 0; i < s->group_count; i++) {
        tables[i] = table;
        widths[i] = BLOCKS;
    }
    fr_batch batch = {FR_SIZED(fr_batch),     .sequence_count = n,   .tokens = tokens,
                      .starts = starts,       .counts = counts,      .outputs = outputs,
                      .block_tables = tables, .table_widths = widths};
    return run_batch(s, &batch, error);
}

static fr_status read_prompt(const fr_tokenizer *tokenizer, const char *text, sequence *into,
                             fr_error *error) {
    fr_buffer ids = {0};
    FR_TRY(fr_tokenizer_encode(tokenizer, text, strlen(text), 0, &ids, error));
    uint64_t count = ids.size / sizeof(int32_t);
    bool fits = count > 0 && count <= MAX_LENGTH - NEW_TOKENS;
    if (fits) {
        memcpy(into->tokens, ids.data, ids.size);
        into->length = into->prompt_length = (int32_t)count;
    }
    fr_buffer_free(&ids);
    return fits ? FR_OK
                : FR_FAIL(error, FR_INVALID_ARGUMENT, "a prompt must have 1 to %d tokens",
                          MAX_LENGTH - NEW_TOKENS);
}

static fr_status generate(scheduler *s, char **prompts, sequence *all, int count, fr_error *error) {
    const fr_tokenizer *tokenizer;
    FR_TRY(fr_model_tokenizer(s->model, &tokenizer, error));
    for (int i = 0; i < count; i++) {
        FR_TRY(read_prompt(tokenizer, prompts[i], &all[i], error));
        FR_TRY(fr_model_check_prompt(s->model, all[i].tokens, all[i].length, error));
    }
    FR_TRY(fr_model_load(s->model, error));
    FR_TRY(describe(s, error));
    FR_TRY(allocate_cache(s, error));
    for (int admitted = 0; admitted < count || s->running_count > 0; retire_finished(s)) {
        while (admitted < count && admit(s, &all[admitted])) {
            admitted++;
        }
        FR_TRY(take_step(s, error));
    }
    for (int i = 0; i < count; i++) {
        fr_buffer text = {0};
        uint64_t length = (uint64_t)all[i].length;
        FR_TRY(fr_tokenizer_decode(tokenizer, all[i].tokens, length, 0, &text, error));
        printf("[%d] %s\n", i, (const char *)text.data);
        fr_buffer_free(&text);
    }
    return FR_OK;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        (void)fprintf(stderr, "usage: %s MODEL_FOLDER PROMPT...\n", argv[0]);
        return 2;
    }
    fr_error error = {.message = "out of memory"};
    fr_runtime *runtime = NULL;
    scheduler s = {0};
    sequence *all = calloc((size_t)argc - 2, sizeof *all);
    bool succeeded = all && fr_runtime_create(FR_ABI_VERSION, NULL, &runtime, &error) == FR_OK &&
                     fr_model_open(runtime, argv[1], NULL, &s.model, &error) == FR_OK &&
                     generate(&s, argv + 2, all, argc - 2, &error) == FR_OK;
    if (!succeeded) {
        (void)fprintf(stderr, "%s\n", error.message);
    }

    json_object_put(s.description);
    fr_model_close(s.model);
    fr_runtime_destroy(runtime);
    free(all);
    return succeeded ? 0 : 1;
}
