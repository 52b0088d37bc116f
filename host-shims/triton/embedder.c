#include "embedder.h"

#include "errors.h"

#include <stdlib.h>
#include <string.h>

/* A batch is cut at a few steps' worth of text, since its first call waits for its last. */
enum { MAX_BATCH_CALLS = 1024, BYTES_PER_STEP_TOKEN = 16 };

static void lay_out_texts(embedding *const *calls, size_t count, char *texts, uint64_t *ends) {
    size_t filled = 0;
    for (size_t i = 0; i < count; i++) {
        for (size_t k = 0; k < items_count(calls[i]->texts); k++) {
            json_object *text = items_at(calls[i]->texts, k);
            size_t size = (size_t)json_object_get_string_len(text);
            memcpy(texts + filled, json_object_get_string(text), size);
            *ends++ = filled += size;
        }
    }
}

static void finish_all(embedding *const *calls, size_t count, const fr_embed_request *done,
                       size_t width) {
    size_t row = 0;
    call_report_batch(&calls[0]->call, count);
    for (size_t i = 0; i < count; i++) {
        embedding_finish(calls[i], done->vectors + row * width, width, done->token_counts + row);
        row += items_count(calls[i]->texts);
    }
}

/* Ends all of the calls, or none. */
static fr_status run_together(const embedder *self, embedding *const *calls, size_t count,
                              fr_error *error) {
    size_t rows = 0;
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        rows += items_count(calls[i]->texts);
        size += calls[i]->text_bytes;
        calls[i]->call.started_at = monotonic_nanoseconds();
    }
    size_t width = (size_t)(calls[0]->dimensions ? calls[0]->dimensions : self->width);
    char *texts = malloc(size + 1);
    uint64_t *ends = calloc(rows, sizeof *ends);
    fr_embed_request request = {
        FR_SIZED(fr_embed_request),
        .count = (int32_t)rows,
        .texts = texts,
        .ends = ends,
        .prompt = calls[0]->prompt,
        .prompt_name = calls[0]->prompt_name,
        .dimensions = calls[0]->dimensions,
        .vectors = calloc(rows, width * sizeof(float)),
        .token_counts = calloc(rows, sizeof(int32_t)),
    };
    fr_status status;
    if (texts && ends && request.vectors && request.token_counts) {
        lay_out_texts(calls, count, texts, ends);
        status = fr_embedder_run(self->handle, &request, error);
    } else {
        status = FR_FAIL_MEMORY(error);
    }
    if (status == FR_OK) {
        finish_all(calls, count, &request, width);
    }
    free(texts);
    free(ends);
    free(request.vectors);
    free(request.token_counts);
    return status;
}

/* One bad text fails its whole batch, so the halves are tried until its call stands alone. */
static void run(const embedder *self, embedding *const *calls, size_t count) {
    fr_error error;
    if (run_together(self, calls, count, &error) == FR_OK) {
        return;
    }
    if (count == 1) {
        call_fail(&calls[0]->call, &error);
        return;
    }
    run(self, calls, count / 2);
    run(self, calls + count / 2, count - count / 2);
}

/* The oldest call, and later ones that can share its request. */
static size_t take_batch(embedder *self, embedding **calls) {
    size_t count = 0;
    size_t size = 0;
    pthread_mutex_lock(&self->worker.lock);
    embedding *next = TAILQ_FIRST(&self->waiting);
    while (next && count < MAX_BATCH_CALLS && size < self->batch_bytes) {
        embedding *each = next;
        next = TAILQ_NEXT(each, link);
        if (count == 0 || embeddings_match(calls[0], each)) {
            TAILQ_REMOVE(&self->waiting, each, link);
            worker_remove_call(&self->worker);
            calls[count++] = each;
            size += each->text_bytes;
        }
    }
    pthread_mutex_unlock(&self->worker.lock);
    return count;
}

static void work(void *context) {
    embedder *self = context;
    embedding *calls[MAX_BATCH_CALLS];
    size_t taken = take_batch(self, calls);
    size_t count = 0;
    for (size_t i = 0; i < taken; i++) {
        if (call_is_cancelled(&calls[i]->call)) {
            call_end_cancelled(&calls[i]->call);
            embedding_free(calls[i]);
        } else {
            calls[count++] = calls[i];
        }
    }
    if (count > 0) {
        run(self, calls, count);
    }
    for (size_t i = 0; i < count; i++) {
        embedding_free(calls[i]);
    }
}

fr_status embedder_start(embedder *self, fr_model *model, const json_object *description,
                         fr_error *error) {
    TAILQ_INIT(&self->waiting);
    self->width = json_object_get_int(map_get(map_get(description, "embedding"), "dimensions"));
    self->batch_bytes =
        BYTES_PER_STEP_TOKEN *
        json_object_get_uint64(map_get(map_get(description, "limits"), "max_batch_tokens"));
    FR_TRY(fr_embedder_create(model, &self->handle, error));
    return worker_start(&self->worker, work, self, error);
}

fr_status embedder_add(embedder *self, const call *source, fr_error *error) {
    embedding *created;
    FR_TRY(embedding_create(source, self->width, &created, error));
    pthread_mutex_lock(&self->worker.lock);
    TAILQ_INSERT_TAIL(&self->waiting, created, link);
    worker_add_call(&self->worker);
    pthread_mutex_unlock(&self->worker.lock);
    return FR_OK;
}

void embedder_stop(embedder *self) {
    worker_stop(&self->worker);
    fr_embedder_destroy(self->handle);
}
