#include "graph/layer_call.h"

#include <ferrule/kit/error.h>
#include <ffi.h>
#include <stdlib.h>

struct layer_call {
    const node *node;
    fr_layer_function function;
    frk_view inputs[FR_MAX_LAYER_INPUTS + 1];
    frk_view output;
    ffi_cif interface;
    ffi_type *types[FR_MAX_LAYER_PARAMETERS];
};

typedef struct argument {
    ffi_type *type;
    union {
        const void *pointer;
        int32_t integer;
        float real;
    } value;
} argument;

static argument pointer(const void *value) { return (argument){&ffi_type_pointer, {value}}; }

static argument integer(int32_t value) { return (argument){&ffi_type_sint32, {.integer = value}}; }

static argument rows_in(const frk_view *view, const frk_call_site *site) {
    return pointer(frk_view_data(view, site->slot));
}

static argument argument_for(const layer_call *call, int32_t code, const frk_call_site *site) {
    int32_t index = code & 0xFF;
    switch (code < FR_ARG_INPUT(0) ? code : code - index) {
    case FR_ARG_OUTPUT:
        return rows_in(&call->output, site);
    case FR_ARG_OUTPUT_WIDTH:
        return integer(call->output.width);
    case FR_ARG_ROWS:
        return integer(site->rows);
    case FR_ARG_POSITIONS:
        return pointer(site->positions);
    case FR_ARG_SCRATCH:
        return rows_in(&call->inputs[call->node->input_count - 1], site);
    case FR_ARG_STREAM:
        return pointer(site->stream);
    case FR_ARG_TASK:
        return integer(site->task);
    case FR_ARG_RUNS:
        return pointer(site->runs);
    case FR_ARG_RUN_COUNT:
        return integer(site->run_count);
    case FR_ARG_TARGETS:
        return pointer((const void *)site->targets);
    case FR_ARG_STATE_OFFSET:
        return integer(call->node->state.offset);
    case FR_ARG_INPUT(0):
    case FR_ARG_WEIGHT(0):
        return rows_in(&call->inputs[index], site);
    case FR_ARG_INPUT_WIDTH(0):
        return integer(call->inputs[index].width);
    case FR_ARG_INTEGER(0):
        return integer(call->node->call.integers[index]);
    default:
        return (argument){&ffi_type_float, {.real = call->node->call.reals[index]}};
    }
}

fr_status layer_call_create(const node *n, bool on_cuda, const frk_view *inputs, frk_view output,
                            layer_call **call, fr_error *error) {
    const registered_layer *layer = n->call.layer;
    fr_layer_function function = on_cuda ? layer->layer.cuda : layer->layer.cpu;
    layer_call *created = malloc(sizeof *created);
    if (!created) {
        return FR_FAIL_MEMORY(error);
    }
    *created = (layer_call){.node = n, .function = function, .output = output};
    memcpy(created->inputs, inputs, (size_t)n->input_count * sizeof *inputs);
    for (int32_t i = 0; i < layer->layer.signature_length; i++) {
        created->types[i] = argument_for(created, layer->signature[i], &(frk_call_site){0}).type;
    }
    if (ffi_prep_cif(&created->interface, FFI_DEFAULT_ABI, (unsigned)layer->layer.signature_length,
                     &ffi_type_sint32, created->types) != FFI_OK) {
        free(created);
        return FR_FAIL(error, FR_PLUGIN_ERROR, "libffi refuses the signature of %s", layer->name);
    }
    *call = created;
    return FR_OK;
}

fr_status layer_call_run(void *call, const frk_call_site *site, fr_error *error) {
    layer_call *bound = call;
    const registered_layer *layer = bound->node->call.layer;
    argument arguments[FR_MAX_LAYER_PARAMETERS];
    void *addresses[FR_MAX_LAYER_PARAMETERS];
    for (int32_t i = 0; i < layer->layer.signature_length; i++) {
        arguments[i] = argument_for(bound, layer->signature[i], site);
        addresses[i] = &arguments[i].value;
    }
    ffi_sarg result = 0;
    ffi_call(&bound->interface, bound->function, &result, addresses);
    if ((int32_t)result != 0) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "the layer %s failed with code %d%s%s", layer->name,
                       (int32_t)result, *bound->node->scope ? ", in " : "", bound->node->scope);
    }
    return FR_OK;
}
