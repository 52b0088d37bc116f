#include "errors.h"

#include <string.h>
#include <utf8proc.h>

fr_status from_triton(triton_error *failure, fr_error *error) {
    if (!failure) {
        return FR_OK;
    }
    fr_error_format(error, FR_WRONG_STATE, "%s", TRITONSERVER_ErrorMessage(failure));
    TRITONSERVER_ErrorDelete(failure);
    return FR_WRONG_STATE;
}

void log_failure(triton_error *failure) {
    fr_error error;
    if (from_triton(failure, &error) != FR_OK) {
        log_line(TRITON_LOG_ERROR, "%s", error.message);
    }
}

/* A message may quote a client's bytes, or cut them short. If it is not UTF-8, a gRPC client cannot
 * read it, and loses every request of its stream. */
static void mend_characters(char *text) {
    while (*text) {
        utf8proc_int32_t character;
        utf8proc_ssize_t size =
            utf8proc_iterate((utf8proc_uint8_t *)text, (utf8proc_ssize_t)strlen(text), &character);
        if (size > 0) {
            text += size;
        } else {
            *text++ = '?';
        }
    }
}

static int code_of(fr_status status) {
    switch (status) {
    case FR_INVALID_ARGUMENT:
    case FR_NOT_FOUND:
    case FR_UNSUPPORTED:
        return TRITON_INVALID;
    case FR_BUSY:
        return TRITON_UNAVAILABLE;
    default:
        return TRITON_INTERNAL;
    }
}

triton_error *to_triton(const fr_error *error) {
    fr_error mended = *error;
    mend_characters(mended.message);
    return TRITONSERVER_ErrorNew(code_of(error->status), mended.message);
}

fr_status blame(fr_error *error, const char *subject) {
    fr_error cause = *error;
    return FR_FAIL(error, cause.status, "%s: %s", subject, cause.message);
}

void append_name(fr_error *error, const char *name, bool is_first) {
    size_t used = strlen(error->message);
    (void)snprintf(error->message + used, sizeof error->message - used, "%s%s",
                   is_first ? " " : ", ", name);
}

void log_line(int level, const char *format, ...) {
    char line[2 * sizeof(fr_error)];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    (void)from_triton(TRITONSERVER_LogMessage(level, "ferrule", 0, line), NULL);
}
