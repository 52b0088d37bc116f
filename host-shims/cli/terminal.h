/* Writing for people. */
#ifndef FERRULE_CLI_TERMINAL_H
#define FERRULE_CLI_TERMINAL_H

/* Writes a line to standard output. Names come from files that others wrote, so control
 * characters are shown as escapes and never reach the terminal. */
__attribute__((format(printf, 1, 2))) void print_line(const char *format, ...);

/* The same on standard error, after "ferrule: ". */
__attribute__((format(printf, 1, 2))) void print_notice(const char *format, ...);

/* Returns the pointer. If an allocation made it NULL, says so and exits. */
__attribute__((returns_nonnull)) void *allocated(void *pointer);

/* Returned by value, so that format_bytes(n).text can be an argument of printf. */
typedef struct short_text {
    char text[32];
} short_text;

/* In powers of 1000, such as "269.1 MB". */
short_text format_bytes(double bytes);

#endif
