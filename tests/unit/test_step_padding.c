/* Steps that a graph pads leave the null block and every idle block as they were. */
#include "step/model.h"
#include "tiny_model.h"
#include "unit.h"

#include <stdlib.h>

/* Sequence s has the blocks 2s + 1 and 2s + 2 of one arena, for its first and second group. */
enum { SEQUENCES = 11, BLOCKS = 2 * SEQUENCES + 4, BLOCK_TOKENS = 32, PATTERN = 0x5A };

static void advance(fr_model *model, int32_t sequences, int32_t *lengths) {
    int32_t tokens[SEQUENCES + 2] = {0};
    int32_t counts[SEQUENCES];
    int32_t tables[2][SEQUENCES][2];
    for (int32_t s = 0; s < sequences; s++) {
        counts[s] = s == 1 ? 3 : 1;
        for (int32_t i = 0; i < 4; i++) {
            tables[i / 2][s][i % 2] = 2 * s + 1 + i / 2;
        }
    }
    fr_batch batch = {FR_SIZED(fr_batch),
                      .sequence_count = sequences,
                      .tokens = tokens,
                      .starts = lengths,
                      .counts = counts,
                      .block_tables = (const int32_t *[]){tables[0][0], tables[1][0]},
                      .table_widths = (const int32_t[]){2, 2}};
    fr_step *step = NULL;
    fr_step_result result = {FR_SIZED(fr_step_result)};
    assert_ok(fr_step_forward(model, &batch, &step, &error));
    assert_ok(fr_step_wait(step, &result, &error));
    fr_step_release(step);
    for (int32_t s = 0; s < sequences; s++) {
        lengths[s] += counts[s];
    }
}

static void only_named_blocks_change(void **state) {
    fr_model *model = tiny_model_open(*state, "\"dtype\": \"bfloat16\", \"exact\": false");
    const fr_cache_layout layout = {FR_SIZED(fr_cache_layout), 1, (const int32_t[]){BLOCKS}, NULL,
                                    (const int32_t[]){BLOCK_TOKENS, BLOCK_TOKENS}};
    assert_ok(fr_model_load(model, &error));
    assert_ok(fr_model_allocate_cache(model, &layout, &error));
    const cache_arena *arena = &model->cache.arenas[0];
    const device *on = &model->device;
    size_t bytes = BLOCKS * arena->page_bytes;
    char *before = test_malloc(bytes);
    char *after = test_malloc(bytes);
    memset(before, PATTERN, bytes);
    assert_ok(on->backend->upload(on->handle, arena->pages, before, bytes, &error));

    const int32_t batches[] = {3, 9, SEQUENCES, 7, 3, 1};
    int32_t lengths[SEQUENCES] = {0};
    for (size_t i = 0; i < sizeof batches / sizeof batches[0]; i++) {
        advance(model, batches[i], lengths);
        assert_ok(on->backend->download(on->handle, after, arena->pages, bytes, &error));
        for (int32_t block = 0; block < BLOCKS; block++) {
            size_t start = (size_t)block * arena->page_bytes;
            bool is_named = block > 0 && block <= 2 * batches[i] &&
                            (block - 1) % 2 < model->cache.program.group_count;
            assert_int_equal(memcmp(before + start, after + start, arena->page_bytes) != 0,
                             is_named);
        }
        memcpy(before, after, bytes);
    }
    assert_int_equal(model->graph_step_count, testing_on_cuda() ? model->step_count : 0);
    test_free(before);
    test_free(after);
    fr_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        {"Mamba-2", only_named_blocks_change, NULL, NULL, TINY_HYBRID},
        {"a plugin's layer with state", only_named_blocks_change, NULL, NULL,
         "\"model_type\": \"qwen3_5_text\", \"full_attention_interval\": 2, \"head_dim\": 32, "
         "\"linear_num_key_heads\": 2, \"linear_num_value_heads\": 4"},
        {"latent attention", only_named_blocks_change, NULL, NULL,
         "\"model_type\": \"deepseek_v3\", \"num_key_value_heads\": 4, \"q_lora_rank\": null"},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
