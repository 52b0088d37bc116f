/* Between Ferrule's errors and Triton's, and Triton's log. */
#ifndef FERRULE_TRITON_ERRORS_H
#define FERRULE_TRITON_ERRORS_H

#include "triton.h"

#include <ferrule/kit/error.h>

#define REFUSE(error, ...) FR_FAIL(error, FR_INVALID_ARGUMENT, __VA_ARGS__)

/* Takes over the failure, which may be NULL. */
fr_status from_triton(triton_error *failure, fr_error *error);
#define TRITON_TRY(call, error) FR_TRY(from_triton(call, error))

/* For a failure that there is no one to return to. Takes it over; it may be NULL. */
void log_failure(triton_error *failure);

triton_error *to_triton(const fr_error *error);

/* Puts words before the message, and returns the status. */
fr_status blame(fr_error *error, const char *subject);

/* Adds to the message a name of the list that it ends with. */
void append_name(fr_error *error, const char *name, bool is_first);

__attribute__((format(printf, 2, 3))) void log_line(int level, const char *format, ...);

#endif
