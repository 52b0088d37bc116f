/* The keys at the start of one GGUF file. docs/gguf.md lists the limits. */
#ifndef FERRULE_GGUF_HEADER_H
#define FERRULE_GGUF_HEADER_H

#include "checkpoint/byte_reader.h"
#include "support/file.h"
#include "support/json.h"

enum { GGUF_MAX_NAME = 255 };

/* Left where it lies in the file, since a tokenizer's have many entries. */
typedef struct gguf_list {
    char *key;
    uint32_t type;
    size_t count;
    byte_reader entries;
} gguf_list;

typedef struct gguf_header {
    json_object *values;    /* by key; null for a list */
    ARRAY(gguf_list) lists; /* sorted by key */
    uint64_t tensor_count;
    byte_reader records; /* of the tensors, and the rest of the file */
} gguf_header;

bool gguf_has_magic(mapped_file file);

/* Borrows the file. Release the header whether or not this succeeds. */
fr_status gguf_header_read(mapped_file file, gguf_header *header, fr_error *error);
void gguf_header_release(gguf_header *header);

/* A key or a tensor's name, which `what` says. */
fr_status gguf_read_name(byte_reader *in, const char *what, char name[GGUF_MAX_NAME + 1],
                         fr_error *error);

/* These leave the result as it is if the key is absent. A text is UTF-8, and an integer is from 0
 * to `most`. */
fr_status gguf_text(const gguf_header *header, const char *key, const char **text, fr_error *error);
fr_status gguf_integer(const gguf_header *header, const char *key, int64_t most, int64_t *integer,
                       fr_error *error);
fr_status gguf_bool(const gguf_header *header, const char *key, bool *value, fr_error *error);

/* A copy of the list, to read entries from. Without the key, one with no key and no entries. */
fr_status gguf_texts(const gguf_header *header, const char *key, gguf_list *list, fr_error *error);
fr_status gguf_numbers(const gguf_header *header, const char *key, gguf_list *list,
                       fr_error *error);
span gguf_next_text(gguf_list *list);
double gguf_next_number(gguf_list *list);

/* A new reference to a key's value, whether or not that is a list; NULL if it is absent. */
fr_status gguf_value(const gguf_header *header, const char *key, json_object **value,
                     fr_error *error);

#endif
