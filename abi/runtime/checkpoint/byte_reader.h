/* Reading little-endian fields from a file that may be cut short. */
#ifndef FERRULE_CHECKPOINT_BYTE_READER_H
#define FERRULE_CHECKPOINT_BYTE_READER_H

#include "text/span.h"

/* Reading past the end gives zeroes and empty spans, so a run of reads needs one check. */
typedef struct byte_reader {
    span rest;
    bool overran;
} byte_reader;

static inline span read_bytes(byte_reader *in, uint64_t size) {
    in->overran = in->overran || size > in->rest.size;
    span bytes = span_between(in->rest, 0, in->overran ? 0 : size);
    in->rest = span_from(in->rest, bytes.size);
    return bytes;
}

/* Of at most eight bytes. */
static inline uint64_t read_unsigned(byte_reader *in, size_t size) {
    span bytes = read_bytes(in, size);
    uint64_t value = 0;
    for (size_t i = bytes.size; i-- > 0;) {
        value = value << 8 | (uint8_t)bytes.data[i];
    }
    return value;
}

static inline byte_reader reader_at(span file, uint64_t offset) {
    byte_reader in = {file};
    read_bytes(&in, offset);
    return in;
}

#endif
