/* Filling an fr_error, for code on either side of the ABI. */
#ifndef FERRULE_KIT_ERROR_H
#define FERRULE_KIT_ERROR_H

#include <ferrule/base.h>
#include <stdarg.h>
#include <stdio.h>

__attribute__((format(printf, 3, 4))) static inline void
fr_error_format(fr_error *error, fr_status status, const char *format, ...) {
    if (!error) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    error->status = status;
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

/* Fills error, which may be NULL, and evaluates to status. A macro, so that analysers see that. */
#define FR_FAIL(error, status, ...) (fr_error_format(error, status, __VA_ARGS__), (status))

#define FR_FAIL_MEMORY(error) FR_FAIL(error, FR_OUT_OF_MEMORY, "out of host memory")

/* Returns from the enclosing function if the call fails. */
#define FR_TRY(call)                                                                               \
    do {                                                                                           \
        fr_status try_status = (call);                                                             \
        if (try_status != FR_OK) {                                                                 \
            return try_status;                                                                     \
        }                                                                                          \
    } while (0)

#endif
