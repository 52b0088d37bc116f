#include "call.h"
#include "errors.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

uint64_t monotonic_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static void append(reply *self, output_id id, const void *data, size_t size) {
    bytes *content = &self->outputs[id].content;
    char *grown = realloc(content->data, content->size + size + 1);
    if (!grown) {
        self->out_of_memory = true;
        return;
    }
    memcpy(grown + content->size, data, size);
    *content = (bytes){grown, content->size + size};
}

void reply_add_count(reply *self, output_id id, uint32_t count) {
    append(self, id, &count, sizeof count);
    self->outputs[id].count++;
}

void reply_add_float(reply *self, output_id id, float number) {
    append(self, id, &number, sizeof number);
    self->outputs[id].count++;
}

void reply_add_text(reply *self, output_id id, const char *text, size_t size) {
    reply_add_joined(self, id, (bytes){"", 0}, text, size);
}

void reply_add_joined(reply *self, output_id id, bytes start, const char *text, size_t size) {
    reply_add_count(self, id, (uint32_t)(start.size + size));
    append(self, id, start.data, start.size);
    append(self, id, text, size);
}

void reply_add_json(reply *self, output_id id, json_object *value) {
    const char *json = value ? value_json(value) : NULL;
    if (json) {
        reply_add_text(self, id, json, strlen(json));
    } else {
        self->out_of_memory = true;
    }
    json_object_put(value);
}

static fr_status write_output(triton_response *response, const reply *content, output_id id,
                              fr_error *error) {
    const tensor *kind = &output_tensors[id];
    bytes source = content->outputs[id].content;
    triton_output *output;
    void *target;
    int memory = TRITON_HOST_MEMORY;
    int64_t device = 0;
    TRITON_TRY(TRITONBACKEND_ResponseOutput(response, &output, kind->name, kind->type,
                                            &content->outputs[id].count, 1),
               error);
    TRITON_TRY(TRITONBACKEND_OutputBuffer(output, &target, source.size, &memory, &device), error);
    if (memory == TRITON_GPU_MEMORY) {
        return REFUSE(error, "%s must be in host memory", kind->name);
    }
    memcpy(target, source.data, source.size);
    return FR_OK;
}

/* Frees the reply. A response that cannot be filled is kept for the failure, since the gRPC server
 * loses count if one is never sent. */
static fr_status begin_response(call *self, reply *content, fr_error *error) {
    fr_status status =
        content->out_of_memory
            ? FR_FAIL_MEMORY(error)
            : from_triton(TRITONBACKEND_ResponseNew(&self->response, self->request), error);
    for (output_id id = 0; id < OUTPUT_COUNT; id++) {
        if (status == FR_OK && self->wants[id] && content->outputs[id].count > 0) {
            status = write_output(self->response, content, id, error);
        }
        free(content->outputs[id].content.data);
    }
    return status;
}

fr_status call_send(call *self, reply *content, fr_error *error) {
    FR_TRY(begin_response(self, content, error));
    triton_response *response = self->response;
    self->response = NULL;
    return from_triton(TRITONBACKEND_ResponseSend(response, 0, NULL), error);
}

/* Takes over the failure, which may be NULL. The statistics come first, so that a client which has
 * its response finds them counted. */
static void end(call *self, triton_error *failure) {
    uint64_t now = monotonic_nanoseconds();
    log_failure(TRITONBACKEND_ModelInstanceReportStatistics(
        self->instance, self->request, !failure, self->taken_at, self->started_at, now, now));
    if (!self->response) {
        log_failure(TRITONBACKEND_ResponseNew(&self->response, self->request));
    }
    if (self->response) {
        log_failure(TRITONBACKEND_ResponseSend(self->response, TRITON_LAST_RESPONSE, failure));
    }
    log_failure(TRITONBACKEND_RequestRelease(self->request, TRITON_RELEASE_ALL));
    if (failure) {
        TRITONSERVER_ErrorDelete(failure);
    }
    for (input_id id = 0; id < INPUT_COUNT; id++) {
        free(self->inputs[id].data);
    }
}

void call_finish(call *self, reply *content) {
    fr_error error;
    end(self, begin_response(self, content, &error) == FR_OK ? NULL : to_triton(&error));
}

void call_fail(call *self, const fr_error *cause) { end(self, to_triton(cause)); }

void call_end_cancelled(call *self) {
    end(self, TRITONSERVER_ErrorNew(TRITON_CANCELLED, "the request was cancelled"));
}

void call_report_batch(const call *self, size_t count) {
    uint64_t now = monotonic_nanoseconds();
    log_failure(TRITONBACKEND_ModelInstanceReportBatchStatistics(
        self->instance, count, self->taken_at, self->started_at, now, now));
}
