/* A tensor that views a run of elements through an offset and strides. */
#ifndef FERRULE_CHECKPOINT_STRIDED_H
#define FERRULE_CHECKPOINT_STRIDED_H

#include "checkpoint/checkpoint.h"

/* No number is negative. The offset and the strides count elements. */
typedef struct strided_view {
    size_t element_size;
    int64_t offset;
    int32_t rank;
    int64_t shape[MAX_TENSOR_RANK];
    int64_t strides[MAX_TENSOR_RANK];
} strided_view;

/* Whether it stays inside a storage of that size, and its own size can be counted. The other
 * functions need that to hold. */
bool strided_fits(const strided_view *view, size_t storage_bytes);

size_t strided_bytes(const strided_view *view);

/* Whether the elements lie end to end in row-major order. */
bool strided_is_contiguous(const strided_view *view);

/* Copies a view that is not contiguous into that order. The copy behaves as a mapped file does. */
fr_status strided_gather(const strided_view *view, const char *storage, mapped_file *copy,
                         fr_error *error);

#endif
