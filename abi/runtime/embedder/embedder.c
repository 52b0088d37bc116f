/* The embedder's API: from a request's texts, through two steps in flight, to its vectors. */
#include "embedder/feed.h"
#include "embedder/packer.h"
#include "support/boundary.h"
#include "support/numbers.h"

#include <stdlib.h>

/* A submitted step, and the text that each of its output rows belongs to. */
typedef struct flight {
    fr_step *step;
    ARRAY(int32_t) texts;
} flight;

struct fr_embedder {
    fr_model *model;
    int32_t threads;
    packer packer;
    flight filling, running;
};

/* One call to fr_embedder_run. */
typedef struct job {
    fr_embedder *embedder;
    fr_embed_request request;
    size_t width;      /* of the model's vectors */
    size_t dimensions; /* of the caller's */
    bool renormalises;
    int32_t pool_start;
    feed *feed;
} job;

fr_status fr_embedder_create(fr_model *model, fr_embedder **embedder, fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(embedder, error);
    if (!model->graph.embeds) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "this model generates; to pool its hidden states, open it with the task "
                       "\"embed\"");
    }
    FR_TRY(model_claim(model, error));
    fr_embedder *created = calloc(1, sizeof *created);
    if (!created) {
        model_unclaim(model);
        return FR_FAIL_MEMORY(error);
    }
    int32_t threads = model->settings.backend.threads;
    *created = (fr_embedder){model, threads ? threads : frk_usable_cores()};
    fr_status status = fr_model_load(model, error);
    if (status == FR_OK) {
        status = packer_init(&created->packer, model, error);
    }
    if (status != FR_OK) {
        fr_embedder_destroy(created);
        return status;
    }
    *embedder = created;
    return FR_OK;
}

void fr_embedder_destroy(fr_embedder *embedder) {
    if (embedder) {
        model_unclaim(embedder->model);
        packer_free(&embedder->packer);
        free(embedder->filling.texts.items);
        free(embedder->running.texts.items);
        free(embedder);
    }
}

static fr_status deliver(const job *work, int32_t text, const float *embedding, fr_error *error) {
    if (numbers_find_nan(embedding, work->width) < work->width) {
        return FR_FAIL(error, FR_NUMERIC_ERROR, "text %d: its embedding holds a NaN", text);
    }
    float *vector = work->request.vectors + (size_t)text * work->dimensions;
    memcpy(vector, embedding, work->dimensions * sizeof *vector);
    if (work->renormalises) {
        double squares = 0;
        for (size_t i = 0; i < work->dimensions; i++) {
            squares += (double)vector[i] * (double)vector[i];
        }
        double length = fmax(sqrt(squares), 1e-12);
        for (size_t i = 0; i < work->dimensions; i++) {
            vector[i] = (float)((double)vector[i] / length);
        }
    }
    return FR_OK;
}

static fr_status land(const job *work, flight *arriving, fr_error *error) {
    fr_step_result result = {FR_SIZED(fr_step_result)};
    fr_status status = arriving->step ? fr_step_wait(arriving->step, &result, error) : FR_OK;
    for (int32_t row = 0; status == FR_OK && row < result.row_count; row++) {
        status = deliver(work, arriving->texts.items[row],
                         result.embeddings + (size_t)row * work->width, error);
    }
    fr_step_release(arriving->step);
    arriving->step = NULL;
    arriving->texts.count = 0;
    return status;
}

/* Submits the packed batch, and only then waits for the one before it. */
static fr_status submit(const job *work, fr_error *error) {
    fr_embedder *self = work->embedder;
    FR_TRY(fr_step_forward(self->model, &self->packer.batch, &self->filling.step, error));
    packer_clear(&self->packer);
    flight earlier = self->running;
    self->running = self->filling;
    self->filling = earlier;
    return land(work, &self->filling, error);
}

static fr_status add_text(const job *work, int32_t index, fr_error *error) {
    fr_embedder *self = work->embedder;
    const fr_embed_request *request = &work->request;
    tokenised_text text;
    FR_TRY(feed_take(work->feed, &text, error));
    if (request->token_counts) {
        request->token_counts[index] = text.count;
    }
    if (request->truncated) {
        request->truncated[index] = text.was_cut;
    }
    if (text.count == 0) {
        memset(request->vectors + (size_t)index * work->dimensions, 0,
               work->dimensions * sizeof(float));
        return FR_OK;
    }
    fr_error cause;
    fr_status status = fr_model_check_prompt(self->model, text.tokens, text.count, &cause);
    if (status != FR_OK) {
        return FR_FAIL(error, status, "text %d: %s", index, cause.message);
    }
    int32_t packed = 0;
    while ((packed += packer_add(&self->packer, text.tokens, text.count, packed,
                                 work->pool_start)) < text.count) {
        FR_TRY(submit(work, error));
    }
    return ARRAY_PUSH(&self->filling.texts, index) ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status embed_all(const job *work, fr_error *error) {
    fr_embedder *self = work->embedder;
    packer_clear(&self->packer);
    self->filling.texts.count = 0;
    for (int32_t i = 0; i < work->request.count; i++) {
        FR_TRY(add_text(work, i, error));
    }
    return self->packer.row_count > 0 ? submit(work, error) : FR_OK;
}

static fr_status check_request(const job *work, fr_error *error) {
    const fr_embed_request *request = &work->request;
    if (request->dimensions < 0 || (size_t)request->dimensions > work->width) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "dimensions is %d, but the model's vectors have %zu", request->dimensions,
                       work->width);
    }
    if (request->count < 0 || (request->count > 0 && (!request->ends || !request->vectors))) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the request has %d texts, and needs their ends and room for their vectors",
                       request->count);
    }
    for (int32_t i = 0; i < request->count; i++) {
        if ((i > 0 && request->ends[i] < request->ends[i - 1]) ||
            (request->ends[i] > 0 && !request->texts)) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "text %d ends before it starts, or the texts are null", i);
        }
    }
    return FR_OK;
}

static fr_status choose_prompt(const pooling *of_model, const fr_embed_request *request,
                               const char **prompt, fr_error *error) {
    const char *name = request->prompt_name ? request->prompt_name : of_model->default_prompt;
    if (request->prompt || !name) {
        *prompt = request->prompt ? request->prompt : "";
        return FR_OK;
    }
    *prompt = json_object_get_string(json_object_object_get(of_model->prompts, name));
    if (*prompt) {
        return FR_OK;
    }
    name_list known = {0};
    json_object_iter each;
    json_object_object_foreachC(of_model->prompts, each) {
        name_list_add(&known, each.key);
    }
    return FR_FAIL(error, FR_INVALID_ARGUMENT,
                   "the model has no prompt named \"%.200s\"; it has: %s", name,
                   known.count ? known.text : "none");
}

static fr_status start_job(job *work, fr_error *error) {
    fr_model *model = work->embedder->model;
    const graph *g = &model->graph;
    const fr_pooler *pooler = &g->pooling.made;
    work->width = (size_t)graph_node(g, g->logits)->width;
    FR_TRY(check_request(work, error));
    work->dimensions = work->request.dimensions ? (size_t)work->request.dimensions : work->width;
    work->renormalises = work->request.dimensions && pooler->normalises;
    feed_settings settings = {.max_tokens = g->context,
                              .cuts_start = pooler->cuts_start,
                              .lowercases = pooler->lowercases,
                              .threads = work->embedder->threads};
    FR_TRY(choose_prompt(&g->pooling, &work->request, &settings.prompt, error));
    FR_TRY(fr_model_tokenizer(model, &settings.tokenizer, error));
    int32_t prompt_length = 0;
    fr_error cause;
    if (*settings.prompt && feed_measure_prompt(&settings, &prompt_length, &cause) != FR_OK) {
        return FR_FAIL(error, cause.status, "the prompt: %s", cause.message);
    }
    work->pool_start = pooler->skips_prompt ? prompt_length : 0;
    return feed_start(&work->request, settings, &work->feed, error);
}

fr_status fr_embedder_run(fr_embedder *embedder, const fr_embed_request *request, fr_error *error) {
    REQUIRE_ARGUMENT(embedder, error);
    FR_TRY(model_check_ready(embedder->model, error));
    job work = {embedder};
    FR_TRY(import_struct(&work.request, sizeof work.request, request, "fr_embed_request", error));
    FR_TRY(start_job(&work, error));
    fr_status status = embed_all(&work, error);
    feed_stop(work.feed);
    fr_status of_last = land(&work, &embedder->running, status == FR_OK ? error : NULL);
    return status == FR_OK ? of_last : status;
}
