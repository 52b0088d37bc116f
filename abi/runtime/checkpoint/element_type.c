#include "checkpoint/element_type.h"

#include "support/array.h"

#include <string.h>

static const element_type element_types[] = {
    {"F32", FR_FLOAT32, 4}, {"F16", FR_FLOAT16, 2},   {"BF16", FR_BFLOAT16, 2},
    {"F64", .size = 8},     {"I64", .size = 8, true}, {"I32", .size = 4, true},
    {"I16", .size = 2},     {"I8", .size = 1},        {"U8", .size = 1},
    {"BOOL", .size = 1},    {"F8_E4M3", .size = 1},   {"F8_E5M2", .size = 1},
    {"F8_E8M0", .size = 1}, {"Q8_0", FRK_Q8_0},       {"Q4_0", FRK_Q4_0},
    {"Q4_1", FRK_Q4_1},     {"Q5_0", FRK_Q5_0},       {"Q5_1", FRK_Q5_1},
    {"IQ4_NL", FRK_IQ4_NL}, {"Q4_K", FRK_Q4_K},       {"Q5_K", FRK_Q5_K},
    {"Q6_K", FRK_Q6_K},     {"IQ4_XS", FRK_IQ4_XS},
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
