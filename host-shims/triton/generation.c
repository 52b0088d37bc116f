#include "generation.h"

#include "errors.h"
#include "logprobs.h"

#include <stdlib.h>
#include <string.h>

static fr_status check_inputs(const call *source, fr_error *error) {
    if (source->inputs[EMBEDDING_REQUEST].data) {
        return REFUSE(error, "this model generates, so it takes no embedding_request; to pool its "
                             "states, load it with \"task\": \"embed\"");
    }
    if (!source->inputs[TEXT_INPUT].data) {
        return REFUSE(error, "text_input is missing");
    }
    if (call_flag(source, STREAM) && source->inputs[EXCLUDE_INPUT_IN_OUTPUT].data &&
        !call_flag(source, EXCLUDE_INPUT_IN_OUTPUT)) {
        return REFUSE(
            error, "a stream never repeats the prompt, so exclude_input_in_output cannot be false");
    }
    return FR_OK;
}

static fr_status prepare(generation *self, fr_model *model, fr_error *error) {
    FR_TRY(parameters_read(&self->parameters, &self->call, model, error));
    FR_TRY(fr_model_tokenizer(model, &self->tokenizer, error));
    bytes text = self->call.inputs[TEXT_INPUT];
    if (fr_tokenizer_encode(self->tokenizer, text.data, text.size, 0, &self->prompt, error) !=
        FR_OK) {
        return blame(error, "text_input");
    }
    self->prompt_tokens = (uint32_t)(self->prompt.size / sizeof(int32_t));

    fr_request *request = &self->parameters.request;
    request->tokens = self->prompt.data;
    request->token_count = (int32_t)self->prompt_tokens;
    self->lists_logprobs = request->flags & FR_REQUEST_LOGPROBS;
    request->flags |= self->call.wants[CUMULATIVE_LOGPROB] ? FR_REQUEST_LOGPROBS : 0;
    request->flags |= call_flag(&self->call, STREAM) ? FR_REQUEST_STREAM : 0;

    self->choices = calloc((size_t)self->parameters.choices, sizeof *self->choices);
    if (!self->choices) {
        return FR_FAIL_MEMORY(error);
    }
    self->unfinished = self->choice_count = self->parameters.choices;
    return FR_OK;
}

fr_status generation_create(const call *source, fr_model *model, generation **created,
                            fr_error *error) {
    FR_TRY(check_inputs(source, error));
    generation *self = calloc(1, sizeof *self);
    if (!self) {
        return FR_FAIL_MEMORY(error);
    }
    self->call = *source;
    fr_status status = prepare(self, model, error);
    if (status != FR_OK) {
        generation_free(self);
        return status;
    }
    *created = self;
    return FR_OK;
}

static void free_request(generation *self) {
    parameters_free(&self->parameters);
    self->parameters = (parameters){0};
    fr_buffer_free(&self->prompt);
}

fr_status generation_submit(generation *self, fr_engine *engine, fr_error *error) {
    fr_sampling samplings[MAX_CHOICES];
    fr_request requests[MAX_CHOICES];
    const fr_request *pointers[MAX_CHOICES];
    uint64_t ids[MAX_CHOICES];
    for (int32_t i = 0; i < self->choice_count; i++) {
        samplings[i] = self->parameters.sampling;
        samplings[i].seed += (uint64_t)i;
        requests[i] = self->parameters.request;
        requests[i].sampling = &samplings[i];
        pointers[i] = &requests[i];
    }
    self->call.started_at = monotonic_nanoseconds();
    FR_TRY(fr_engine_submit(engine, pointers, self->choice_count, ids, error));
    for (int32_t i = 0; i < self->choice_count; i++) {
        self->choices[i] = (choice){.id = ids[i], .owner = self};
    }
    free_request(self);
    return FR_OK;
}

/* "None" is what vLLM's backend sends. */
static const char *reason_name(int32_t reason) {
    return reason == FR_UNFINISHED ? "None" : reason == FR_FINISH_STOP ? "stop" : "length";
}

static void add_choice(const generation *self, const choice *each, reply *content) {
    static const fr_event no_news = {.text = ""};
    const fr_event *event = each->unsent ? each->unsent : &no_news;
    const call *source = &self->call;
    bool echoes = !call_flag(source, STREAM) && !call_flag(source, EXCLUDE_INPUT_IN_OUTPUT);
    reply_add_joined(content, TEXT_OUTPUT, echoes ? source->inputs[TEXT_INPUT] : (bytes){"", 0},
                     event->text, event->text_size);
    const char *reason = reason_name(each->finish_reason);
    reply_add_text(content, FINISH_REASON, reason, strlen(reason));
    reply_add_float(content, CUMULATIVE_LOGPROB, (float)each->cumulative_logprob);
    reply_add_count(content, NUM_OUTPUT_TOKENS, (uint32_t)event->token_count);
    if (source->wants[LOGPROBS] && self->lists_logprobs) {
        reply_add_json(content, LOGPROBS, logprobs_to_json(event->logprobs, self->tokenizer));
    } else {
        reply_add_text(content, LOGPROBS, "null", strlen("null"));
    }
}

static reply take_unsent(generation *self) {
    reply content = {0};
    reply_add_count(&content, NUM_INPUT_TOKENS, self->prompt_tokens);
    for (choice *each = self->choices; each < self->choices + self->choice_count; each++) {
        add_choice(self, each, &content);
        fr_event_free(each->unsent);
        each->unsent = NULL;
    }
    return content;
}

void generation_advance(choice *subject, fr_event *event, fr_engine *engine) {
    generation *self = subject->owner;
    fr_event_free(subject->unsent); /* only a generation that has stopped leaves one */
    subject->unsent = event;
    subject->finish_reason = event->finish_reason;
    self->unfinished -= event->finish_reason != FR_UNFINISHED;
    for (int32_t i = 0; event->logprobs && i < event->logprobs->count; i++) {
        subject->cumulative_logprob += event->logprobs->logprobs[i];
    }
    if (event->finish_reason == FR_FINISH_ERROR) {
        generation_stop(self, engine, event->error);
    }
    if (!self->stopped && self->unfinished > 0 && call_flag(&self->call, STREAM)) {
        reply content = take_unsent(self);
        fr_error error;
        if (call_send(&self->call, &content, &error) != FR_OK) {
            generation_stop(self, engine, &error);
        }
    }
}

void generation_stop(generation *self, fr_engine *engine, const fr_error *cause) {
    if (self->stopped) {
        return;
    }
    self->stopped = true;
    if (cause) {
        self->failure = *cause;
    }
    for (int32_t i = 0; i < self->choice_count; i++) {
        (void)fr_engine_cancel(engine, self->choices[i].id, NULL); /* fails if it has finished */
    }
}

void generation_end(generation *self) {
    if (!self->stopped) {
        reply content = take_unsent(self);
        call_report_batch(&self->call, 1);
        call_finish(&self->call, &content);
    } else if (self->failure.status != FR_OK) {
        call_fail(&self->call, &self->failure);
    } else {
        call_end_cancelled(&self->call);
    }
    generation_free(self);
}

void generation_free(generation *self) {
    free_request(self);
    for (int32_t i = 0; i < self->choice_count; i++) {
        fr_event_free(self->choices[i].unsent);
    }
    free(self->choices);
    free(self);
}
