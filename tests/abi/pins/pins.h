/* What released programs rely on, as assertions. A line here is never changed or removed. */
#ifndef FERRULE_TESTS_PINS_H
#define FERRULE_TESTS_PINS_H

#include <stddef.h>

#define HAS_TYPE(expression, ...) __builtin_types_compatible_p(__typeof__(expression), __VA_ARGS__)

#define FIELD(type, name, offset, ...)                                                             \
    _Static_assert(offsetof(type, name) == (offset) && HAS_TYPE(((type *)0)->name, __VA_ARGS__),   \
                   #type "." #name " has moved or changed its type")

/* For a struct that cannot grow. */
#define SIZE(type, bytes) _Static_assert(sizeof(type) == (bytes), #type " has changed its size")

#define FUNCTION(name, ...) _Static_assert(HAS_TYPE(name, __VA_ARGS__), #name " has changed")

#define VALUE(name, value) _Static_assert((name) == (value), #name " has changed")

#endif
