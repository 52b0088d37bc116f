/* Growable arrays whose growth can fail. */
#ifndef FERRULE_SUPPORT_ARRAY_H
#define FERRULE_SUPPORT_ARRAY_H

#include <stdbool.h>
#include <stddef.h>

/* All zeroes is empty; free(array.items) releases it. */
#define ARRAY(type)                                                                                \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count;                                                                              \
        size_t capacity;                                                                           \
    }

/* Makes room for `extra` more items. False if memory ran out, with the array unchanged. */
#define ARRAY_RESERVE(array, extra)                                                                \
    ((array)->capacity - (array)->count >= (size_t)(extra) ||                                      \
     array_grow(&(array)->items, &(array)->capacity, (array)->count, (extra),                      \
                sizeof(__typeof__(*(array)->items))))

#define ARRAY_PUSH(array, ...)                                                                     \
    (ARRAY_RESERVE(array, 1) ? ((array)->items[(array)->count++] = (__VA_ARGS__), true) : false)

/* Copies `extra` items to the end; source may be NULL if there are none. */
#define ARRAY_APPEND(array, source, extra)                                                         \
    (ARRAY_RESERVE(array, extra) &&                                                                \
     (array_copy_in((array)->items, &(array)->count, (source), (extra), sizeof *(array)->items),   \
      true))

#define COUNT_OF(fixed_array) (sizeof(fixed_array) / sizeof((fixed_array)[0]))

bool array_grow(void *items_address, size_t *capacity, size_t count, size_t extra,
                size_t item_size);
void array_copy_in(void *items, size_t *count, const void *source, size_t extra, size_t item_size);

#endif
