#include "support/array.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

bool array_grow(void *items_address, size_t *capacity, size_t count, size_t extra,
                size_t item_size) {
    size_t most = SIZE_MAX / 2 / item_size;
    if (extra > most - count) {
        return false;
    }
    size_t wanted = *capacity < 4 ? 8 : *capacity * 2;
    if (wanted < count + extra) {
        wanted = count + extra;
    }
    void *items;
    memcpy(&items, items_address, sizeof items);
    items = realloc(items, wanted * item_size);
    if (!items) {
        return false;
    }
    memcpy(items_address, &items, sizeof items);
    *capacity = wanted;
    return true;
}

void array_copy_in(void *items, size_t *count, const void *source, size_t extra, size_t item_size) {
    if (extra > 0) {
        memcpy((char *)items + *count * item_size, source, extra * item_size);
        *count += extra;
    }
}
