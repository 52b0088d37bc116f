/* The records of a GGUF file's tensors, in each of its parts. */
#include "checkpoint/element_type.h"
#include "gguf/file.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    MAX_TENSORS = 1 << 20,
    MAX_RANK = 4,
    MAX_ALIGNMENT = 1 << 30,
    DEFAULT_ALIGNMENT = 32,
    MAX_PARTS = 9999,
};

#define PART_SUFFIX "-%05d-of-%05d.gguf"

static const char *const type_names[] = {
    "F32",     "F16",          "Q4_0",    "Q4_1",         [6] = "Q5_0", "Q5_1",  "Q8_0",
    "Q8_1",    "Q2_K",         "Q3_K",    "Q4_K",         "Q5_K",       "Q6_K",  "Q8_K",
    "IQ2_XXS", "IQ2_XS",       "IQ3_XXS", "IQ1_S",        "IQ4_NL",     "IQ3_S", "IQ2_S",
    "IQ4_XS",  "I8",           "I16",     "I32",          "I64",        "F64",   "IQ1_M",
    "BF16",    [34] = "TQ1_0", "TQ2_0",   [39] = "MXFP4", "NVFP4",      "Q1_0",  "Q2_0"};

static const element_type *known_type(uint64_t id) {
    const char *name = id < COUNT_OF(type_names) ? type_names[id] : NULL;
    const element_type *type = element_type_named(name ? name : "");
    return type->size || frk_is_in_blocks(type->type) ? type : NULL;
}

static fr_status refuse_type(const char *tensor, uint64_t id, fr_error *error) {
    name_list known = {0};
    for (size_t i = 0; i < COUNT_OF(type_names); i++) {
        if (known_type(i) && known_type(i)->type) {
            name_list_add(&known, type_names[i]);
        }
    }
    const char *name = id < COUNT_OF(type_names) ? type_names[id] : NULL;
    return FR_FAIL(error, FR_UNSUPPORTED,
                   "the tensor %s is stored as %s (type %" PRIu64 "); these can be loaded: %s",
                   tensor, name ? name : "an unknown type", id, known.text);
}

static fr_status read_shape(byte_reader *in, stored_tensor *tensor, fr_error *error) {
    uint64_t rank = read_unsigned(in, 4);
    if (rank > MAX_RANK) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "the tensor %s has %" PRIu64 " dimensions; the limit is %d", tensor->name,
                       rank, MAX_RANK);
    }
    tensor->rank = rank ? (int32_t)rank : 1;
    tensor->shape[0] = 1;
    while (rank-- > 0) {
        uint64_t size = read_unsigned(in, 8);
        if (!in->overran && (size < 1 || size > INT32_MAX)) {
            return FR_FAIL(error, FR_BAD_FILE,
                           "the tensor %s has a dimension of %" PRIu64 "; the range is 1 to %d",
                           tensor->name, size, INT32_MAX);
        }
        tensor->shape[rank] = (int64_t)size;
    }
    return FR_OK;
}

/* A size that overflows is left as SIZE_MAX, which fits no file. */
static fr_status measure(stored_tensor *tensor, const element_type *type, fr_error *error) {
    int32_t columns = (int32_t)tensor->shape[tensor->rank - 1];
    int32_t block = type->size ? 1 : frk_packing_of(type->type).block_columns;
    if (columns % block != 0) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "the tensor %s has rows of %d, which are not whole %s blocks of %d",
                       tensor->name, columns, type->name, block);
    }
    tensor->bytes = type->size ? (size_t)columns * type->size : frk_row_bytes(type->type, columns);
    for (int32_t i = 0; i < tensor->rank - 1; i++) {
        if (__builtin_mul_overflow(tensor->bytes, (size_t)tensor->shape[i], &tensor->bytes)) {
            tensor->bytes = SIZE_MAX;
        }
    }
    return FR_OK;
}

/* Appends the tensor without its data. */
static fr_status read_record(byte_reader *in, checkpoint *into, uint64_t *offset, fr_error *error) {
    char name[GGUF_MAX_NAME + 1];
    stored_tensor tensor = {name};
    FR_TRY(gguf_read_name(in, "a tensor's name", name, error));
    FR_TRY(read_shape(in, &tensor, error));
    uint64_t id = read_unsigned(in, 4);
    *offset = read_unsigned(in, 8);
    if (in->overran) {
        return FR_FAIL(error, FR_BAD_FILE, "it is truncated: it ends within the record of %s",
                       name);
    }
    const element_type *type = known_type(id);
    if (!type) {
        return refuse_type(name, id, error);
    }
    FR_TRY(measure(&tensor, type, error));
    tensor.type = type->type;
    tensor.type_name = type->name;
    tensor.is_integer = type->is_integer;
    if (!(tensor.name = strdup(name)) || !ARRAY_PUSH(&into->tensors, tensor)) {
        free(tensor.name);
        return FR_FAIL_MEMORY(error);
    }
    return FR_OK;
}

static fr_status place(stored_tensor *tensor, uint64_t offset, uint64_t alignment, span data,
                       fr_error *error) {
    if (offset % alignment != 0) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "the data of %s does not start on a multiple of %" PRIu64, tensor->name,
                       alignment);
    }
    if (offset > data.size || tensor->bytes > data.size - offset) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "it is truncated: %s has %zu bytes from offset %" PRIu64
                       ", but there are %zu bytes of data",
                       tensor->name, tensor->bytes, offset, data.size);
    }
    tensor->data = data.data + offset;
    return FR_OK;
}

static fr_status read_records(mapped_file file, const gguf_header *header, uint64_t *offsets,
                              checkpoint *into, fr_error *error) {
    int64_t alignment = DEFAULT_ALIGNMENT;
    FR_TRY(gguf_integer(header, "general.alignment", MAX_ALIGNMENT, &alignment, error));
    if (alignment == 0 || (alignment & (alignment - 1)) != 0) {
        return FR_FAIL(error, FR_BAD_FILE, "general.alignment must be a power of two");
    }
    size_t first = into->tensors.count;
    byte_reader in = header->records;
    for (size_t i = 0; i < header->tensor_count; i++) {
        FR_TRY(read_record(&in, into, &offsets[i], error));
    }
    size_t header_bytes = file.size - in.rest.size;
    read_bytes(&in, -header_bytes & (size_t)(alignment - 1));
    span data = in.overran ? SPAN("") : in.rest;
    for (size_t i = 0; i < header->tensor_count; i++) {
        FR_TRY(
            place(&into->tensors.items[first + i], offsets[i], (uint64_t)alignment, data, error));
    }
    file_drop_pages(file.data, header_bytes);
    return FR_OK;
}

typedef struct split {
    int64_t part; /* from 0 */
    int64_t parts;
    int64_t tensors; /* in all of them; -1 if that is not said */
} split;

static fr_status read_split(const gguf_header *header, split *out, fr_error *error) {
    *out = (split){0, 1, -1};
    FR_TRY(gguf_integer(header, "split.no", MAX_PARTS, &out->part, error));
    FR_TRY(gguf_integer(header, "split.count", MAX_PARTS, &out->parts, error));
    FR_TRY(gguf_integer(header, "split.tensors.count", MAX_TENSORS, &out->tensors, error));
    out->parts += out->parts == 0; /* as merging the parts leaves it */
    return FR_OK;
}

static fr_status read_listed(mapped_file file, const gguf_header *header, split expected,
                             checkpoint *into, fr_error *error) {
    split found;
    FR_TRY(read_split(header, &found, error));
    if (memcmp(&found, &expected, sizeof found) != 0) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "its split keys are not those of part %d of %d of this model",
                       (int)expected.part + 1, (int)expected.parts);
    }
    if (header->tensor_count > MAX_TENSORS - into->tensors.count) {
        return FR_FAIL(error, FR_BAD_FILE, "it has %" PRIu64 " tensors; the limit is %d in all",
                       header->tensor_count, MAX_TENSORS);
    }
    uint64_t *offsets = calloc(header->tensor_count + 1, sizeof *offsets);
    fr_status status =
        offsets ? read_records(file, header, offsets, into, error) : FR_FAIL_MEMORY(error);
    free(offsets);
    return status;
}

/* The first part's keys are read again, so that all offsets are checked against this mapping. */
static fr_status read_part(const char *path, const char *called, split expected, checkpoint *into,
                           fr_error *error) {
    mapped_file file;
    FR_TRY(checkpoint_map(into, path, &file, error));
    size_t first = into->tensors.count;
    gguf_header header;
    fr_status status = gguf_header_read(file, &header, error);
    if (status == FR_OK) {
        status = read_listed(file, &header, expected, into, error);
    }
    gguf_header_release(&header);
    FR_TRY(expected.part > 0 ? blame_file(called, status, error) : status);
    return checkpoint_check_disjoint(called, into, first, error);
}

static fr_status read_later_part(const char *first_path, split expected, checkpoint *into,
                                 fr_error *error) {
    char suffix[32];
    int parts = (int)expected.parts;
    size_t length = (size_t)snprintf(suffix, sizeof suffix, PART_SUFFIX, 1, parts);
    size_t stem = strlen(first_path) - length;
    if (strlen(first_path) < length || strcmp(first_path + stem, suffix) != 0) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "it is the first of %d parts, so its name must end in %s", parts, suffix);
    }
    char *path;
    int number = (int)expected.part + 1;
    if (asprintf(&path, "%.*s" PART_SUFFIX, (int)stem, first_path, number, parts) < 0) {
        return FR_FAIL_MEMORY(error);
    }
    fr_status status = read_part(path, strrchr(path, '/') + 1, expected, into, error);
    free(path);
    return status;
}

fr_status gguf_read_tensors(const gguf_file *file, checkpoint *tensors, fr_error *error) {
    *tensors = (checkpoint){0};
    split expected;
    FR_TRY(read_split(&file->header, &expected, error));
    FR_TRY(read_part(file->path, "it is damaged", expected, tensors, error));
    while (++expected.part < expected.parts) {
        FR_TRY(read_later_part(file->path, expected, tensors, error));
    }
    if (expected.parts > 1 && expected.tensors != (int64_t)tensors->tensors.count) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "its parts hold %zu tensors, which is not split.tensors.count",
                       tensors->tensors.count);
    }
    return checkpoint_sort(tensors, error);
}
