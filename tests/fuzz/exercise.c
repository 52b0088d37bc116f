/* Using whatever a parser accepted, since that is where a missing check shows. */
#include "harness.h"
#include "support/msgpack_json.h"
#include "text/utf8.h"

#include <stdio.h>
#include <stdlib.h>

/* Larger models are opened and described, but not run. */
enum { MOST_PARAMETERS = 1 << 21, MOST_OPERATIONS = 400, MOST_SCRATCH_BYTES = 1 << 24 };
enum { PATIENCE_MS = 600 * 1000 };

static const char sample[] = "<s> the Caf\xC3\xA9's e\xCC\x81 12345\r\n\n\t\xE6\x9D\xB1\xE4\xBA\xAC"
                             "\xF0\x9F\x99\x82 ab, abab!\0<|user|>  \xEF\xAC\x81 ";

void exercise_reader(format_reader *read, span file) {
    fr_error error;
    checkpoint opened = {0};
    if (SUCCEEDS(read("input", (mapped_file){file.data, file.size}, &opened, &error))) {
        for (size_t i = 0; i < opened.tensors.count; i++) {
            const stored_tensor *each = &opened.tensors.items[i];
            bool is_inside = each->data >= file.data && each->bytes <= file.size &&
                             (size_t)(each->data - file.data) <= file.size - each->bytes;
            for (size_t k = 0; k < opened.files.count; k++) {
                const mapped_file *copy = &opened.files.items[k];
                is_inside |= each->data == copy->data && each->bytes == copy->size;
            }
            REQUIRE(is_inside || each->bytes == 0);
            REQUIRE(each->rank >= 0 && each->rank <= MAX_TENSOR_RANK);
        }
    }
    checkpoint_close(&opened);
}

static void check_stream(const fr_tokenizer *tokenizer, const int32_t *ids, size_t count,
                         uint32_t flags, span expected) {
    fr_detokenizer *stream;
    REQUIRE(fr_detokenizer_create(tokenizer, NULL, 0, flags, &stream, NULL) == FR_OK);
    for (size_t i = 0; i <= count; i++) {
        const char *text;
        uint64_t size;
        REQUIRE((i < count ? fr_detokenizer_push(stream, ids[i], &text, &size, NULL)
                           : fr_detokenizer_finish(stream, &text, &size, NULL)) == FR_OK);
        REQUIRE(span_starts_with(expected, (span){text, size}));
        expected = span_from(expected, size);
    }
    REQUIRE(expected.size == 0);
    fr_detokenizer_destroy(stream);
}

static void decode(const fr_tokenizer *tokenizer, const int32_t *ids, size_t count,
                   uint32_t flags) {
    fr_error error;
    fr_buffer decoded;
    if (SUCCEEDS(fr_tokenizer_decode(tokenizer, ids, count, flags, &decoded, &error))) {
        span text = {decoded.data, decoded.size};
        REQUIRE(utf8_valid_size(text) == text.size);
        check_stream(tokenizer, ids, count, flags, text);
        fr_buffer_free(&decoded);
    }
}

void exercise_tokenizer(const fr_tokenizer *tokenizer) {
    static const int32_t any_ids[] = {0, 7, 1, 2, 3, 4, 5, 6, 8, 9, 10, 11, 200, 12, 13, 1 << 30};
    fr_error error;
    fr_buffer ids;
    if (SUCCEEDS(fr_tokenizer_encode(tokenizer, sample, sizeof sample - 1, 0, &ids, &error))) {
        decode(tokenizer, ids.data, ids.size / sizeof(int32_t), 0);
        fr_buffer_free(&ids);
    }
    decode(tokenizer, any_ids, COUNT_OF(any_ids), FR_DECODE_KEEP_SPECIAL);
}

static void generate(fr_model *model, const fr_buffer *options, const char *adapter) {
    fr_error error;
    fr_engine *engine;
    if (!SUCCEEDS(fr_engine_create(model, options, &engine, &error))) {
        return;
    }
    fr_sampling sampling = {FR_SIZED(fr_sampling)};
    REQUIRE(fr_model_default_sampling(model, &sampling, NULL) == FR_OK);
    fr_request request = {FR_SIZED(fr_request),
                          .flags = FR_REQUEST_NO_TEXT,
                          .tokens = (const int32_t[]){1, 14, 1},
                          .token_count = 3,
                          .max_tokens = 2,
                          .sampling = &sampling,
                          .adapter = adapter};
    uint64_t id;
    if (SUCCEEDS(fr_engine_submit(engine, &(const fr_request *){&request}, 1, &id, &error))) {
        fr_event *event;
        REQUIRE(fr_engine_poll(engine, id, PATIENCE_MS, &event, NULL) == FR_OK);
        REQUIRE(event->finish_reason != FR_UNFINISHED && event->token_count <= 2);
        REQUIRE(!event->error || event->error->message[0]);
        fr_event_free(event);
    }
    fr_engine_destroy(engine);
}

static void embed(fr_model *model, size_t dimensions) {
    fr_error error;
    fr_embedder *embedder;
    if (!SUCCEEDS(fr_embedder_create(model, &embedder, &error))) {
        return;
    }
    fr_embed_request request = {FR_SIZED(fr_embed_request), .count = 2, .texts = "ab a",
                                .ends = (const uint64_t[]){0, 4},
                                .vectors = calloc(2 * dimensions, sizeof(float))};
    (void)SUCCEEDS(fr_embedder_run(embedder, &request, &error));
    free(request.vectors);
    fr_embedder_destroy(embedder);
}

static json_object *describe(const fr_model *model) {
    fr_buffer packed;
    json_object *description;
    REQUIRE(fr_model_describe(model, &packed, NULL) == FR_OK);
    REQUIRE(msgpack_decode(&packed, &description, NULL) == FR_OK);
    fr_buffer_free(&packed);
    return description;
}

static int64_t integer_at(json_object *map, const char *path) {
    return json_object_get_int64(json_find(map, path));
}

static bool loads_small(fr_model *model) {
    fr_error error;
    if (!SUCCEEDS(fr_model_load(model, &error))) {
        return false;
    }
    json_object *description = describe(model);
    bool is_small = integer_at(description, "memory.scratch") <= MOST_SCRATCH_BYTES;
    json_object_put(description);
    return is_small;
}

void exercise_model(fr_model *model, const fr_buffer *engine_options, const char *adapter) {
    fr_error error;
    if (adapter && !SUCCEEDS(fr_model_load_adapter(model, adapter, adapter, &error))) {
        adapter = NULL;
    }
    json_object *description = describe(model);
    int64_t dimensions = integer_at(description, "embedding.dimensions");
    bool is_small =
        integer_at(description, "parameters") <= MOST_PARAMETERS &&
        json_object_array_length(json_find(description, "operations")) <= MOST_OPERATIONS;
    json_object_put(description);
    if (!is_small || !loads_small(model)) {
        return;
    }
    if (dimensions) {
        embed(model, (size_t)dimensions);
    } else {
        generate(model, engine_options, adapter);
    }
}

void exercise_path(const char *path, const char *options, const char *adapter) {
    char json[512];
    (void)snprintf(json, sizeof json,
                   "{\"device\": \"cpu\", \"cpu_isa\": \"portable\", \"threads\": 1, "
                   "\"max_context\": 16, \"max_batch_tokens\": 16, \"max_sequences\": 2%s}",
                   options);
    fr_buffer model_options;
    fr_buffer engine_options;
    REQUIRE(fr_msgpack_from_json(json, &model_options, NULL) == FR_OK);
    REQUIRE(fr_msgpack_from_json("{\"cache_tokens\": 64}", &engine_options, NULL) == FR_OK);
    fr_error error;
    fr_model *model;
    if (SUCCEEDS(fr_model_open(shared_runtime(), path, &model_options, &model, &error))) {
        exercise_model(model, &engine_options, adapter);
        fr_model_close(model);
    }
    fr_buffer_free(&model_options);
    fr_buffer_free(&engine_options);
}
