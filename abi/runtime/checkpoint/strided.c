#include "checkpoint/strided.h"

#include <ferrule/kit/error.h>
#include <string.h>
#include <sys/mman.h>

bool strided_fits(const strided_view *view, size_t storage_bytes) {
    size_t bytes = view->element_size;
    size_t last = (size_t)view->offset;
    bool overflows = false;
    for (int32_t i = 0; i < view->rank; i++) {
        size_t reach;
        if (view->shape[i] == 0) {
            return true;
        }
        overflows |= __builtin_mul_overflow(bytes, view->shape[i], &bytes);
        overflows |= __builtin_mul_overflow(view->shape[i] - 1, view->strides[i], &reach);
        overflows |= __builtin_add_overflow(last, reach, &last);
    }
    return !overflows && last < storage_bytes / view->element_size;
}

size_t strided_bytes(const strided_view *view) {
    size_t bytes = view->element_size;
    for (int32_t i = 0; i < view->rank; i++) {
        bytes *= (size_t)view->shape[i];
    }
    return bytes;
}

bool strided_is_contiguous(const strided_view *view) {
    size_t expected = 1;
    for (int32_t i = view->rank; i-- > 0;) {
        if (view->shape[i] > 1 && (size_t)view->strides[i] != expected) {
            return strided_bytes(view) == 0;
        }
        expected *= (size_t)view->shape[i];
    }
    return true;
}

/* Returns the end of what it wrote. */
static char *copy_axis(const strided_view *view, int32_t axis, const char *from, char *to) {
    size_t size = view->element_size;
    for (size_t i = 0; i < (size_t)view->shape[axis]; i++) {
        const char *slice = from + i * (size_t)view->strides[axis] * size;
        to =
            axis + 1 < view->rank ? copy_axis(view, axis + 1, slice, to) : mempcpy(to, slice, size);
    }
    return to;
}

fr_status strided_gather(const strided_view *view, const char *storage, mapped_file *copy,
                         fr_error *error) {
    size_t bytes = strided_bytes(view);
    /* Shared, because file_drop_pages would turn private memory to zeroes. */
    char *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
        return FR_FAIL_MEMORY(error);
    }
    copy_axis(view, 0, storage + (size_t)view->offset * view->element_size, data);
    *copy = (mapped_file){data, bytes};
    return FR_OK;
}
