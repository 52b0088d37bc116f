/* One of Triton's requests, from its inputs to its last response. */
#ifndef FERRULE_TRITON_CALL_H
#define FERRULE_TRITON_CALL_H

#include "tensors.h"
#include "triton.h"
#include "values.h"

typedef struct bytes {
    char *data;
    size_t size;
} bytes;

/* It may be moved. One thread uses it at a time. */
typedef struct call {
    triton_instance *instance;
    triton_request *request;
    triton_response *response; /* begun and not yet sent, or NULL */
    uint64_t taken_at;
    uint64_t started_at;       /* of the computation */
    bytes inputs[INPUT_COUNT]; /* copies of each one element; no data if it is not given */
    bool wants[OUTPUT_COUNT];
} call;

/* The outputs of one response. Start from zeroes. */
typedef struct reply {
    struct {
        bytes content;
        int64_t count;
    } outputs[OUTPUT_COUNT];
    bool out_of_memory;
} reply;

uint64_t monotonic_nanoseconds(void);

/* Takes over the request. Even if this fails, the call must be ended. */
fr_status call_open(call *self, triton_instance *instance, triton_request *request,
                    fr_error *error);

/* Whether a boolean input is given and true. */
bool call_flag(const call *self, input_id id);

/* The map that this input holds, with the request's parameters added. Beside the input, a parameter
 * that is not a setting is passed over, since it can be a header that the server forwards. The
 * caller puts the map, also after a failure. */
fr_status call_read_settings(const call *self, input_id id, bool (*is_setting)(const char *name),
                             json_object **settings, fr_error *error);

bool call_is_cancelled(const call *self);

/* Each adds an element to an output. */
void reply_add_text(reply *self, output_id id, const char *text, size_t size);
void reply_add_joined(reply *self, output_id id, bytes start, const char *text, size_t size);
void reply_add_float(reply *self, output_id id, float number);
void reply_add_count(reply *self, output_id id, uint32_t count);
/* Takes over the value. NULL stands for a lack of memory. */
void reply_add_json(reply *self, output_id id, json_object *value);

/* Sends the outputs that the client wants, and frees the reply. */
fr_status call_send(call *self, reply *content, fr_error *error);

/* Each of these ends the call: it sends the last response, and gives the request back. */
void call_finish(call *self, reply *content);
void call_fail(call *self, const fr_error *cause);
void call_end_cancelled(call *self);

/* Tells Triton's statistics that `count` calls, of which this is the first, were computed together.
 */
void call_report_batch(const call *self, size_t count);

#endif
