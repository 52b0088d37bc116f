/* Placing the table's tensors on a device, and having each filled. */
#include "checkpoint/tensor_fill.h"

#include <ferrule/kit/error.h>

enum { ALIGNMENT = 256 };

static frk_format device_type(const tensor *each, device on, fr_dtype compute) {
    if (frk_is_packed(each->type)) {
        return each->type;
    }
    if (each->needs_float32) {
        return FR_FLOAT32;
    }
    bool converts = compute == FR_BFLOAT16 && !on.backend->uses_host_memory;
    return converts || frk_is_packed(each->stored_type) ? compute : each->stored_type;
}

static bool is_used_in_place(const tensor *each, device on) {
    if (!on.backend->uses_host_memory || !each->stored || each->pieces || each->copied ||
        each->kind != TENSOR_WEIGHT || each->transposed || each->stored->type != each->type ||
        each->stored->change) {
        return false;
    }
    return frk_is_packed(each->type) ||
           (uintptr_t)each->stored->data % frk_type_size(each->type) == 0;
}

/* Sets each tensor's address within its region, as far as the region exists, and adds up the sizes.
 * Matrices come first and in order, so that those of one fused product lie end to end. */
static void lay_out(tensor_table *table, size_t sizes[TENSOR_CLASS_COUNT]) {
    for (int vectors = 0; vectors < 2; vectors++) {
        for (size_t i = 0; i < table->tensors.count; i++) {
            tensor *each = &table->tensors.items[i];
            if (each->scales.kind) {
                each->data = table->tensors.items[each->scales.owner].data;
            } else if ((each->rows == 0) == vectors && !each->mapped) {
                char *base = table->regions[each->kind].base;
                each->data = base ? base + sizes[each->kind] : NULL;
                sizes[each->kind] += frk_round_up(tensor_rows(each) * each->row_bytes, ALIGNMENT);
            }
        }
    }
}

static void choose_place(tensor_table *table, tensor *each, device on, fr_dtype compute) {
    each->type = device_type(each, on, compute);
    each->row_bytes =
        on.backend->row_bytes(each->type, each->scales.kind ? each->scales.columns : each->columns);
    each->mapped = is_used_in_place(each, on);
    if (each->mapped) {
        each->data = (char *)each->stored->data;
        table->mapped_bytes += each->stored->bytes;
    }
}

static fr_status fill_all(const tensor_table *table, tensor_filler *filler, fr_error *error) {
    for (size_t i = 0; i < table->tensors.count; i++) {
        FR_TRY(tensor_fill(filler, &table->tensors.items[i], error));
    }
    for (size_t i = 0; i < table->tensors.count; i++) {
        FR_TRY(tensor_table_expand(table, i, filler->on, error));
    }
    return FR_OK;
}

fr_status tensor_table_load(tensor_table *table, device on, fr_dtype compute, fr_error *error) {
    for (size_t i = 0; i < table->tensors.count; i++) {
        choose_place(table, &table->tensors.items[i], on, compute);
    }
    size_t sizes[TENSOR_CLASS_COUNT] = {0};
    lay_out(table, sizes);
    for (int kind = TENSOR_WEIGHT; kind <= TENSOR_DERIVED; kind++) {
        FR_TRY(tensor_table_resize(table, on, (tensor_class)kind, sizes[kind], error));
        sizes[kind] = 0;
    }
    lay_out(table, sizes);

    tensor_filler filler = {on};
    fr_status status = fill_all(table, &filler, error);
    tensor_filler_release(&filler);
    return status;
}
