#include "checkpoint/torch_objects.h"

#include "text/utf8.h"

typedef enum global_role { MAKES_TENSOR, MAKES_PARAMETER, STORAGE_TYPE } global_role;

static const struct torch_global {
    const char *module;
    const char *name;
    global_role role;
    const char *element;
} globals[] = {
    {"torch._utils", "_rebuild_tensor", MAKES_TENSOR},
    {"torch._utils", "_rebuild_tensor_v2", MAKES_TENSOR},
    {"torch._utils", "_rebuild_parameter", MAKES_PARAMETER},
    {"torch._utils", "_rebuild_parameter_with_state", MAKES_PARAMETER},
    {"torch", "FloatStorage", STORAGE_TYPE, "F32"},
    {"torch", "HalfStorage", STORAGE_TYPE, "F16"},
    {"torch", "BFloat16Storage", STORAGE_TYPE, "BF16"},
    {"torch", "DoubleStorage", STORAGE_TYPE, "F64"},
    {"torch", "LongStorage", STORAGE_TYPE, "I64"},
    {"torch", "IntStorage", STORAGE_TYPE, "I32"},
    {"torch", "ShortStorage", STORAGE_TYPE, "I16"},
    {"torch", "CharStorage", STORAGE_TYPE, "I8"},
    {"torch", "ByteStorage", STORAGE_TYPE, "U8"},
    {"torch", "BoolStorage", STORAGE_TYPE, "BOOL"},
};

static bool spells(span text, const char *word) {
    return span_equals(text, (span){word, strlen(word)});
}

int torch_allowed_global(span module, span name) {
    for (int i = 0; i < (int)COUNT_OF(globals); i++) {
        if (spells(module, globals[i].module) && spells(name, globals[i].name)) {
            return i;
        }
    }
    return -1;
}

static bool has_role(const pickle_value *value, global_role role) {
    return value->kind == PICKLE_GLOBAL && value->integer >= 0 &&
           globals[value->integer].role == role;
}

static bool read_count(const pickle_value *value, int64_t *count) {
    *count = value->kind == PICKLE_INTEGER ? value->integer : -1;
    return *count >= 0;
}

/* The id is ("storage", type, key, device, elements). The legacy format adds None, or in very old
 * files a range of another storage. */
bool torch_read_storage(const pickle *source, const pickle_value *value, torch_storage *storage) {
    pickle_cursor id = pickle_items(source, value, PICKLE_PERSISTENT);
    pickle_cursor fields = pickle_items(source, pickle_next(&id), PICKLE_TUPLE);
    const pickle_value *tag = pickle_next(&fields);
    const pickle_value *type = pickle_next(&fields);
    const pickle_value *key = pickle_next(&fields);
    pickle_next(&fields);
    int64_t elements;
    if (tag->kind != PICKLE_TEXT || !spells(tag->text, "storage") ||
        !has_role(type, STORAGE_TYPE) || key->kind != PICKLE_TEXT ||
        !read_count(pickle_next(&fields), &elements) || pickle_next(&fields)->kind != PICKLE_NONE) {
        return false;
    }
    *storage = (torch_storage){key->text, element_type_named(globals[type->integer].element)};
    return !__builtin_mul_overflow(elements, storage->type->size, &storage->bytes);
}

/* False if the value is not a call of a global with that role. */
static bool read_call(const pickle *source, const pickle_value *value, global_role role,
                      pickle_cursor *arguments) {
    pickle_cursor call = pickle_items(source, value, PICKLE_CALL);
    bool fits = has_role(pickle_next(&call), role);
    *arguments = pickle_items(source, pickle_next(&call), PICKLE_TUPLE);
    return fits;
}

/* Returns the tuple's length, or -1. */
static int32_t read_counts(const pickle *source, const pickle_value *tuple,
                           int64_t counts[MAX_TENSOR_RANK]) {
    if (tuple->kind != PICKLE_TUPLE || tuple->count > MAX_TENSOR_RANK) {
        return -1;
    }
    pickle_cursor items = pickle_items(source, tuple, PICKLE_TUPLE);
    for (uint32_t i = 0; i < tuple->count; i++) {
        if (!read_count(pickle_next(&items), &counts[i])) {
            return -1;
        }
    }
    return (int32_t)tuple->count;
}

static bool read_view(const pickle *source, pickle_cursor *arguments, strided_view *view) {
    bool has_offset = read_count(pickle_next(arguments), &view->offset);
    view->rank = read_counts(source, pickle_next(arguments), view->shape);
    return has_offset && view->rank >= 0 &&
           read_counts(source, pickle_next(arguments), view->strides) == view->rank;
}

/* The arguments are storage, offset, shape, strides, requires_grad, hooks and flags. */
fr_status torch_read_tensor(const pickle *source, const pickle_value *value, span name,
                            torch_tensor *tensor, fr_error *error) {
    *tensor = (torch_tensor){0};
    pickle_cursor arguments;
    if (read_call(source, value, MAKES_PARAMETER, &arguments)) {
        value = pickle_next(&arguments);
    }
    if (!read_call(source, value, MAKES_TENSOR, &arguments)) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "its entry %.*s is not a tensor; only a flat dictionary of tensors is read",
                       QUOTED(name));
    }
    if (!torch_read_storage(source, pickle_next(&arguments), &tensor->storage)) {
        return FR_FAIL(error, FR_BAD_FILE, "the storage of %.*s is malformed", QUOTED(name));
    }
    if (!read_view(source, &arguments, &tensor->view)) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "the shape of %.*s is malformed, or has more than %d dimensions",
                       QUOTED(name), MAX_TENSOR_RANK);
    }
    pickle_next(&arguments);
    pickle_next(&arguments);
    if (pickle_next(&arguments)->count > 0) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%.*s is a negated or conjugated view", QUOTED(name));
    }
    tensor->view.element_size = tensor->storage.type->size;
    if (!strided_fits(&tensor->view, tensor->storage.bytes)) {
        return FR_FAIL(error, FR_BAD_FILE, "%.*s reaches past the end of its storage",
                       QUOTED(name));
    }
    return FR_OK;
}
