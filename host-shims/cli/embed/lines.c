#include "embed/lines.h"

#include "hub/files.h"
#include "terminal.h"

#include <errno.h>
#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

enum { MAX_JSON_DEPTH = 256, PAUSE_MILLISECONDS = 20 };

fr_status lines_open(line_reader *self, const char *path, const char *field, fr_error *error) {
    bool is_standard = strcmp(path, "-") == 0;
    *self = (line_reader){is_standard ? stdin : fopen(path, "re"),
                          is_standard ? "standard input" : path, field};
    struct stat facts;
    if (!self->file || fstat(fileno(self->file), &facts) != 0) {
        return fail_with_errno("read", self->name, error);
    }
    self->size = S_ISREG(facts.st_mode) ? facts.st_size : -1;
    return FR_OK;
}

void lines_close(line_reader *self) {
    if (self->file && self->file != stdin) {
        (void)fclose(self->file);
    }
    free(self->line);
    json_object_put(self->parsed);
}

static fr_status refuse(const line_reader *self, const char *problem, const char *detail,
                        fr_error *error) {
    return FR_FAIL(error, FR_BAD_FILE, "%s, line %" PRId64 ": %s%s", self->name, self->line_number,
                   problem, detail);
}

static fr_status read_line(line_reader *self, const char **text, size_t *size, fr_error *error) {
    errno = 0;
    ssize_t length = getline(&self->line, &self->capacity, self->file);
    *text = NULL;
    if (length < 0) {
        return feof(self->file) ? FR_OK : fail_with_errno("read", self->name, error);
    }
    self->bytes_read += length;
    self->line_number++;
    char *start = self->line;
    char *end = start + length;
    if (self->line_number == 1 && strncmp(start, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0) {
        start += strlen(BYTE_ORDER_MARK);
    }
    if (start == end) {
        return FR_OK;
    }
    bool has_line_feed = end[-1] == '\n';
    end -= has_line_feed;
    while (end > start && end[-1] == '\r') {
        end--;
    }
    *end = '\0';
    if (start + strlen(start) < end) {
        return refuse(self, "there is a NUL byte, as in UTF-16; save the file as UTF-8", "", error);
    }
    if (self->line_number == 1 && !has_line_feed && strchr(start, '\r')) {
        return refuse(self, "the lines end with CR alone; save the file with LF or CRLF", "",
                      error);
    }
    *text = start;
    *size = (size_t)(end - start);
    return FR_OK;
}

/* The surrogate that an escape at `at` stands for, or 0. */
static uint32_t surrogate_at(const char *at) {
    if (at[0] != '\\' || at[1] != 'u') {
        return 0;
    }
    char digits[5] = {0};
    memcpy(digits, at + 2, strnlen(at + 2, 4));
    uint32_t unit = (uint32_t)strtoul(digits, NULL, 16);
    return unit >= 0xD800 && unit <= 0xDFFF ? unit : 0;
}

/* json-c turns a lone surrogate into U+FFFD, and some releases do so to whole pairs, such as those
 * of U+2D800 to U+2DFFF. Here a pair becomes UTF-8, and a lone one a byte that UTF-8 forbids.
 * Returns the new size. */
static size_t decode_surrogates(char *line) {
    enum { ESCAPE_BYTES = 6 };
    char *to = line;
    for (const char *from = line; *from;) {
        uint32_t high = surrogate_at(from);
        if (!high) {
            if (from[0] == '\\' && from[1]) {
                *to++ = *from++;
            }
            *to++ = *from++;
            continue;
        }
        from += ESCAPE_BYTES;
        uint32_t low = surrogate_at(from);
        if (high >= 0xDC00 || low < 0xDC00) {
            *to++ = '\xFF';
            continue;
        }
        from += ESCAPE_BYTES;
        uint32_t character = 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
        *to++ = (char)(0xF0 | character >> 18);
        for (int shift = 12; shift >= 0; shift -= 6) {
            *to++ = (char)(0x80 | (character >> shift & 0x3F));
        }
    }
    *to = '\0';
    return (size_t)(to - line);
}

static fr_status parse_line(line_reader *self, const char **text, size_t *size, fr_error *error) {
    if (*size >= INT32_MAX) {
        return refuse(self, "the line is too long", "", error);
    }
    *size = decode_surrogates(self->line + (*text - self->line));
    json_tokener *parser = allocated(json_tokener_new_ex(MAX_JSON_DEPTH));
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    json_object_put(self->parsed);
    self->parsed = json_tokener_parse_ex(parser, *text, (int)*size + 1);
    enum json_tokener_error problem = json_tokener_get_error(parser);
    json_tokener_free(parser);
    if (problem != json_tokener_success) {
        return refuse(self, "this is not one JSON value: ", json_tokener_error_desc(problem),
                      error);
    }
    bool is_object = json_object_is_type(self->parsed, json_type_object);
    json_object *value = is_object ? tree_get(self->parsed, self->field) : self->parsed;
    if (!json_object_is_type(value, json_type_string)) {
        return refuse(self, "expected a string, or an object with one in the --field ", self->field,
                      error);
    }
    *text = json_object_get_string(value);
    *size = (size_t)json_object_get_string_len(value);
    return FR_OK;
}

/* The stream's buffer may still hold lines. They do not each wait for the same pause. */
bool lines_have_paused(line_reader *self) {
    struct pollfd input = {fileno(self->file), POLLIN};
    self->has_paused =
        self->size < 0 && poll(&input, 1, self->has_paused ? 0 : PAUSE_MILLISECONDS) == 0;
    return self->has_paused;
}

fr_status lines_next(line_reader *self, const char **text, size_t *size, fr_error *error) {
    do {
        FR_TRY(read_line(self, text, size, error));
    } while (self->field && *text && !(*text)[strspn(*text, " \t")]);
    return self->field && *text ? parse_line(self, text, size, error) : FR_OK;
}
