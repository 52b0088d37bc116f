#include "checkpoint/element_type.h"

#include "support/array.h"

#include <string.h>

static const element_type element_types[] = {
    {"F32", FR_FLOAT32, 4}, {"F16", FR_FLOAT16, 2},   {"BF16", FR_BFLOAT16, 2},
    {"F64", .size = 8},     {"I64", .size = 8, true}, {"I32", .size = 4, true},
    {"I16", .size = 2},     {"I8", .size = 1},        {"U8", .size = 1},
    {"BOOL", .size = 1},    {"F8_E4M3", .size = 1},   {"F8_E5M2", .size = 1},
};

const element_type *element_type_named(const char *name) {
    static const element_type unknown = {"an unknown type"};
    for (size_t i = 0; i < COUNT_OF(element_types); i++) {
        if (strcmp(name, element_types[i].name) == 0) {
            return &element_types[i];
        }
    }
    return &unknown;
}
