#include "terminal.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void *allocated(void *pointer) {
    if (!pointer) {
        (void)fputs("ferrule: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return pointer;
}

__attribute__((format(printf, 2, 0))) static void write_line(FILE *stream, const char *format,
                                                             va_list arguments) {
    char *formatted;
    char *line = allocated(vasprintf(&formatted, format, arguments) < 0 ? NULL : formatted);
    for (const unsigned char *byte = (unsigned char *)line; *byte; byte++) {
        if (*byte < ' ' || *byte == 0x7f) {
            (void)fprintf(stream, "\\x%02x", *byte);
        } else {
            (void)fputc(*byte, stream);
        }
    }
    (void)fputc('\n', stream);
    free(line);
}

void print_line(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line(stdout, format, arguments);
    va_end(arguments);
}

void print_notice(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)fputs("ferrule: ", stderr);
    write_line(stderr, format, arguments);
    va_end(arguments);
}

short_text format_bytes(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    size_t unit = 0;
    for (; bytes >= 1000 && unit + 1 < sizeof units / sizeof *units; unit++) {
        bytes /= 1000;
    }
    int decimals = unit == 0 ? 0 : unit < 3 ? 1 : 2;
    short_text result;
    (void)snprintf(result.text, sizeof result.text, "%.*f %s", decimals, bytes, units[unit]);
    return result;
}
