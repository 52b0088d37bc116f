/* Nearly every change of bytes breaks a JSON text, and so tests only the JSON library. */
#include "harness.h"

#include <stdlib.h>

static const char *const values[] = {
    "0",
    "1",
    "2",
    "3",
    "4",
    "7",
    "8",
    "16",
    "24",
    "32",
    "64",
    "255",
    "512",
    "1025",
    "65536",
    "-1",
    "16777216",
    "2147483647",
    "-2147483648",
    "4294967296",
    "0.5",
    "2.0",
    "1e-40",
    "1e39",
    "-1e308",
    "NaN",
    "Infinity",
    "true",
    "false",
    "null",
    "\"\"",
    "\"a\"",
    "\"\\u0000\"",
    "\"..\"",
    "[]",
    "[0]",
    "[1,2]",
    "[null]",
    "{}",
    "{\"a\":1}",
    "9223372036854775807",
};

/* The value that follows a colon, bracket or comma at or after `from`; empty if there is none. */
static span find_value(span text, size_t from) {
    size_t start = from;
    while (start < text.size && !(text.data[start] && strchr(":[,", text.data[start]))) {
        start++;
    }
    start += start < text.size;
    size_t end = start;
    bool quoted = false;
    for (int depth = 0; end < text.size && text.data[end]; end++) {
        char c = text.data[end];
        if (quoted) {
            end += c == '\\' && end + 1 < text.size;
            quoted = c != '"';
        } else if (depth == 0 && c == ':') {
            start = end + 1; /* that was a key */
        } else if (depth == 0 && strchr(",]}", c)) {
            break;
        } else {
            quoted = c == '"';
            depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        }
    }
    return span_between(text, start, end);
}

size_t mutate_json(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    if (size == 0 || rand_r(&seed) % 2) {
        return LLVMFuzzerMutate(data, size, max_size);
    }
    span text = {(const char *)data, size};
    span old = find_value(text, (size_t)rand_r(&seed) % size);
    const char *listed = values[(size_t)rand_r(&seed) % COUNT_OF(values)];
    span fresh = rand_r(&seed) % 3 ? (span){listed, strlen(listed)}
                                   : find_value(text, (size_t)rand_r(&seed) % size);
    char copy[1024];
    if (fresh.size > sizeof copy || size - old.size + fresh.size > max_size) {
        return LLVMFuzzerMutate(data, size, max_size);
    }
    memcpy(copy, fresh.data, fresh.size);
    size_t start = (size_t)(old.data - text.data);
    memmove(data + start + fresh.size, data + start + old.size, size - start - old.size);
    memcpy(data + start, copy, fresh.size);
    return size - old.size + fresh.size;
}
