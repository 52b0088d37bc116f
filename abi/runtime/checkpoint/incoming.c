#include "checkpoint/incoming.h"

#include "checkpoint/element_type.h"
#include "checkpoint/restore.h"
#include "support/boundary.h"

#include <stdlib.h>

static fr_status refuse(const fr_tensor *given, const char *fault, fr_error *error) {
    return FR_FAIL(error, FR_INVALID_ARGUMENT, "the tensor %.500s %s", given->name, fault);
}

static fr_status read_layout(incoming *in, const fr_tensor *given, fr_error *error) {
    strided_view *view = &in->view;
    if (given->rank < 0 || given->rank > MAX_TENSOR_RANK || (given->rank > 0 && !given->shape)) {
        return refuse(given, "has no shape, or too many dimensions", error);
    }
    view->rank = in->stored.rank = given->rank;
    for (int32_t i = 0; i < given->rank; i++) {
        view->shape[i] = in->stored.shape[i] = given->shape[i];
        view->strides[i] = given->strides && given->shape[i] > 1 ? given->strides[i] : 0;
        if (view->shape[i] < 0 || view->strides[i] < 0) {
            return refuse(given, "has a negative size or stride", error);
        }
    }
    if (!strided_fits(view, PTRDIFF_MAX)) {
        return refuse(given, "is larger than any memory", error);
    }
    in->stored.bytes = strided_bytes(view);
    in->is_strided = given->strides && !strided_is_contiguous(view);
    if (frk_is_packed(in->stored.type)) {
        frk_packing packing = frk_packing_of(in->stored.type);
        if (in->is_strided || view->rank == 0 ||
            view->shape[view->rank - 1] % packing.block_columns) {
            return refuse(given, "is of a type in blocks, but not dense rows of whole blocks",
                          error);
        }
        in->stored.bytes =
            in->stored.bytes / (size_t)packing.block_columns * (size_t)packing.block_bytes;
    }
    return given->data || in->stored.bytes == 0 ? FR_OK : refuse(given, "has no data", error);
}

fr_status incoming_import(incoming *in, const fr_tensor *theirs, device on, fr_error *error) {
    fr_tensor given;
    FR_TRY(import_struct(&given, sizeof given, theirs, "fr_tensor", error));
    if (!given.name || !given.type) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "a tensor lacks its name or its type");
    }
    const element_type *type = element_type_named(given.type);
    *in = (incoming){{(char *)given.name, given.type, type->type, type->is_integer,
                      .data = given.data, .is_borrowed = true},
                     given.on_device != 0,
                     .view = {type->size ? type->size : 1}};
    FR_TRY(read_layout(in, &given, error));
    if (in->on_device && on.backend->uses_host_memory) {
        return refuse(&given, "is in CUDA memory, but the model is on the CPU", error);
    }
    return in->on_device ? on.backend->await_stream(on.handle, given.stream, given.data, error)
                         : FR_OK;
}

static size_t span_bytes(const incoming *in) {
    size_t last = 0;
    for (int32_t i = 0; i < in->view.rank; i++) {
        last += (size_t)(in->view.shape[i] - 1) * (size_t)in->view.strides[i];
    }
    return in->is_strided ? (last + 1) * in->view.element_size : in->stored.bytes;
}

fr_status incoming_to_host(const incoming *in, device on, host_copy *copy, fr_error *error) {
    *copy = (host_copy){.tensor = {in->stored}};
    const char **data = &copy->tensor.stored.data;
    if (in->stored.change) {
        return stored_restore(&copy->tensor.stored, &copy->allocated, error);
    }
    if (in->on_device) {
        if (!(*data = copy->allocated = malloc(span_bytes(in)))) {
            return FR_FAIL_MEMORY(error);
        }
        FR_TRY(on.backend->download(on.handle, copy->allocated, in->stored.data, span_bytes(in),
                                    error));
    }
    if (in->is_strided) {
        FR_TRY(strided_gather(&in->view, *data, &copy->gathered, error));
        *data = copy->gathered.data;
    }
    return FR_OK;
}

void host_copy_release(host_copy *copy) {
    free(copy->allocated);
    file_unmap(&copy->gathered);
}

fr_status incoming_fill(const incoming *in, size_t offset, size_t bytes, tensor target,
                        tensor_filler *filler, fr_error *error) {
    host_copy copy = {.tensor = *in};
    copy.tensor.stored.data += offset;
    copy.tensor.stored.bytes = bytes;
    target.stored = &copy.tensor.stored;
    target.pieces = NULL;
    target.mapped = false;
    incoming range = copy.tensor;
    fr_status status = tensor_is_read_by_host(&target)
                           ? incoming_to_host(&range, filler->on, &copy, error)
                           : FR_OK;
    if (status == FR_OK) {
        status = tensor_fill(filler, &target, error);
    }
    host_copy_release(&copy);
    return status;
}

typedef union element {
    float single;
    uint16_t half;
} element;

static float value_at(const stored_tensor *stored, size_t index) {
    float value;
    frk_decode_row(stored->type, stored->data + index * frk_type_size(stored->type), 1, 0, 1,
                   &value);
    return value;
}

static bool is_plain(const stored_tensor *stored) {
    return stored->type && !frk_is_packed(stored->type);
}

static bool have_equal_values(const stored_tensor *one, fr_dtype rounded_to,
                              const stored_tensor *other) {
    if (!is_plain(one) || !is_plain(other)) {
        return strcmp(one->type_name, other->type_name) == 0 &&
               memcmp(one->data, other->data, one->bytes) == 0;
    }
    for (size_t i = 0; i < one->bytes / frk_type_size(one->type); i++) {
        element rounded;
        frk_store(&rounded, rounded_to, 0, value_at(one, i));
        float value = frk_load(&rounded, rounded_to, 0);
        if (value != value_at(other, i) && !(isnan(value) && isnan(value_at(other, i)))) {
            return false;
        }
    }
    return true;
}

fr_status incoming_equals(const incoming *in, fr_dtype rounded_to, const incoming *other, device on,
                          bool *equal, fr_error *error) {
    host_copy copies[2] = {0};
    fr_status status = incoming_to_host(in, on, &copies[0], error);
    if (status == FR_OK && other != in) {
        status = incoming_to_host(other, on, &copies[1], error);
    }
    *equal = status == FR_OK && have_equal_values(&copies[0].tensor.stored, rounded_to,
                                                  &copies[other != in].tensor.stored);
    host_copy_release(&copies[0]);
    host_copy_release(&copies[1]);
    return status;
}
