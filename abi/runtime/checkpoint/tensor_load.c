/* Placing the table's tensors on a device and filling them. */
#include "checkpoint/tensor_table.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <xxhash.h>

enum { ALIGNMENT = 256, CHUNK_ELEMENTS = 1 << 20 };

static size_t device_bytes(const tensor *each) {
    return tensor_elements(each) * frk_type_size(each->type);
}

static fr_dtype device_type(const tensor *each, device on, fr_dtype compute) {
    if (each->needs_float32) {
        return FR_FLOAT32;
    }
    return compute == FR_BFLOAT16 && !on.backend->uses_host_memory ? FR_BFLOAT16
                                                                   : each->stored_type;
}

static bool is_stored_as_needed(const tensor *each) {
    return each->stored && each->type == each->stored_type && each->kind == TENSOR_WEIGHT;
}

static bool is_used_in_place(const tensor *each, device on) {
    return on.backend->uses_host_memory && is_stored_as_needed(each) &&
           (uintptr_t)each->stored->data % frk_type_size(each->type) == 0;
}

/* Sets each tensor's address within its region, as far as the region exists, and adds up the sizes.
 * Matrices come first and in order, so that those of one fused product lie end to end. */
static void lay_out(tensor_table *table, device on, size_t sizes[TENSOR_CLASS_COUNT]) {
    for (int vectors = 0; vectors < 2; vectors++) {
        for (size_t i = 0; i < table->tensors.count; i++) {
            tensor *each = &table->tensors.items[i];
            if ((each->rows == 0) == vectors && !is_used_in_place(each, on)) {
                char *base = table->regions[each->kind].base;
                each->data = base ? base + sizes[each->kind] : NULL;
                sizes[each->kind] += frk_round_up(device_bytes(each), ALIGNMENT);
            }
        }
    }
}

static fr_status fill_dummy(const tensor *each, device on, fr_error *error) {
    /* A matrix keeps the variance of its input. */
    float spread = each->rows ? sqrtf(3.0F / (float)each->columns) : 0.25F;
    return on.backend->fill_random(on.handle, each->data, each->type, tensor_elements(each),
                                   XXH3_64bits(each->name, strlen(each->name)),
                                   each->is_gain ? 1.0F : 0.0F, spread, error);
}

static void convert(const tensor *each, const char *from, void *to, size_t count) {
    size_t size = frk_type_size(each->stored_type);
    for (size_t i = 0; i < count; i++) {
        union {
            float single;
            uint16_t half;
        } aligned;
        memcpy(&aligned, from + i * size, size == 4 ? 4 : 2);
        float value = frk_load(&aligned, each->stored_type, 0);
        frk_store(to, each->type, i, each->kind == TENSOR_DERIVED ? value + each->offset : value);
    }
}

static fr_status fill_from_file(const tensor *each, device on, void *chunk, fr_error *error) {
    size_t elements = tensor_elements(each);
    size_t from_size = frk_type_size(each->stored_type);
    size_t to_size = frk_type_size(each->type);
    for (size_t done = 0; done < elements; done += CHUNK_ELEMENTS) {
        size_t count = elements - done < CHUNK_ELEMENTS ? elements - done : CHUNK_ELEMENTS;
        const char *from = each->stored->data + done * from_size;
        const void *ready = from;
        if (!is_stored_as_needed(each)) {
            convert(each, from, chunk, count);
            ready = chunk;
        }
        FR_TRY(on.backend->upload(on.handle, each->data + done * to_size, ready, count * to_size,
                                  error));
        file_drop_pages(from, count * from_size);
    }
    return FR_OK;
}

static fr_status fill(tensor_table *table, tensor *each, device on, void *chunk, fr_error *error) {
    if (each->kind == TENSOR_CONSTANT) {
        return on.backend->upload(on.handle, each->data, each->elements, device_bytes(each), error);
    }
    if (is_used_in_place(each, on)) {
        each->data = (char *)each->stored->data;
        table->mapped_bytes += each->stored->bytes;
        return FR_OK;
    }
    return each->stored ? fill_from_file(each, on, chunk, error) : fill_dummy(each, on, error);
}

fr_status tensor_table_load(tensor_table *table, device on, fr_dtype compute, fr_error *error) {
    for (size_t i = 0; i < table->tensors.count; i++) {
        table->tensors.items[i].type = device_type(&table->tensors.items[i], on, compute);
    }
    size_t sizes[TENSOR_CLASS_COUNT] = {0};
    lay_out(table, on, sizes);
    for (int kind = TENSOR_WEIGHT; kind <= TENSOR_DERIVED; kind++) {
        FR_TRY(tensor_table_resize(table, on, (tensor_class)kind, sizes[kind], error));
        sizes[kind] = 0;
    }
    lay_out(table, on, sizes);

    void *chunk = malloc(CHUNK_ELEMENTS * sizeof(float));
    fr_status status = chunk ? FR_OK : FR_FAIL_MEMORY(error);
    for (size_t i = 0; status == FR_OK && i < table->tensors.count; i++) {
        status = fill(table, &table->tensors.items[i], on, chunk, error);
    }
    free(chunk);
    return status;
}
