/* Types that hosts and plugins share, and the rules that every header here follows.
 *
 * Growth. The ABI only appends: functions, table slots, enum values and struct fields. A struct
 * that can grow starts with struct_size and has no padding. The reader takes a field beyond that
 * size as zero, and zero always means the behaviour from before the field existed.
 *
 * Pointers. Arguments are borrowed for the call unless the function says otherwise. Strings are
 * UTF-8, and end with NUL unless a length goes with them.
 *
 * Errors. A function that can fail returns an fr_status and, on failure only, fills the caller's
 * fr_error, which may be NULL. Each can return FR_INVALID_ARGUMENT for a null or short argument,
 * and FR_OUT_OF_MEMORY; other codes are listed with the function. A failed call changes nothing
 * unless the function says otherwise. */
#ifndef FERRULE_BASE_H
#define FERRULE_BASE_H

#include <stddef.h>
#include <stdint.h>

#define FR_ABI_MAJOR 1
#define FR_ABI_MINOR 0
#define FR_ABI_VERSION ((uint32_t)FR_ABI_MAJOR << 16 | FR_ABI_MINOR)

#ifdef __cplusplus
#define FR_API extern "C" __attribute__((visibility("default")))
#else
#define FR_API __attribute__((visibility("default")))
#endif

/* Opens the initialiser of a growable struct: fr_batch batch = {FR_SIZED(fr_batch), ...}; */
#define FR_SIZED(type) .struct_size = sizeof(type)

typedef int32_t fr_status;
enum {
    FR_OK = 0,
    FR_INVALID_ARGUMENT = 1,
    FR_NOT_FOUND = 2,
    FR_BAD_FILE = 3,    /* a config, checkpoint or tokenizer is damaged or inconsistent */
    FR_UNSUPPORTED = 4, /* well formed, but nothing here can honour it */
    FR_OUT_OF_MEMORY = 5,
    FR_DEVICE_ERROR = 6,
    FR_WRONG_STATE = 7, /* called out of order, or in a forked child */
    FR_BUSY = 8,        /* a limit is reached for now; the same call can succeed later */
    FR_TIMEOUT = 9,
    FR_PLUGIN_ERROR = 10,
    FR_NUMERIC_ERROR = 11, /* the logits were NaN, or no token was allowed */
};

/* The caller owns it, so reporting a failure needs no allocation and no global. Never grows. */
typedef struct fr_error {
    fr_status status;
    char message[2044];
} fr_error;

typedef int32_t fr_dtype;
enum {
    FR_DTYPE_DEFAULT = 0,
    FR_FLOAT32 = 1,
    FR_FLOAT16 = 2, /* for storage only */
    FR_BFLOAT16 = 3,
};

#endif
