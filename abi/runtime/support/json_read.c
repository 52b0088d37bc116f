/* Reading JSON as Python does: with bare NaN and Infinity, and keeping a repeated key's last value.
 * json-c's own parser crashes, or silently shortens a string, when memory runs out. */
#include "support/file.h"
#include "support/json_events.h"
#include "support/json_tree.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>

enum { MAX_JSON_BYTES = 100 << 20 };

typedef struct reader {
    json_tree tree;
    bool only_counts;   /* in the first pass, so that too many values take no memory */
    span word;          /* what the number being parsed stands for, if it is not empty */
    text_buffer digits; /* with a NUL after them */
    fr_status status;
    fr_error *error;
} reader;

static span bare_word(span text) {
    const span words[] = {SPAN("NaN"), SPAN("Infinity"), SPAN("-Infinity")};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (text.data[0] == words[i].data[0] && span_starts_with(text, words[i])) {
            return words[i];
        }
    }
    return SPAN("");
}

/* yajl knows no bare word, so it gets a number of the same length. */
static span next_piece(void *context, span rest) {
    reader *in = context;
    in->word = bare_word(rest);
    if (in->word.size > 0) {
        return (span){" 0       ", in->word.size};
    }
    bool quoted = false;
    for (size_t i = 0; i < rest.size; i++) {
        if (!quoted && bare_word(span_from(rest, i)).size > 0) {
            return span_between(rest, 0, i);
        }
        quoted ^= rest.data[i] == '"';
        i += quoted && rest.data[i] == '\\';
    }
    return rest;
}

static int go_on(reader *in, fr_status status) {
    in->status = status;
    return status == FR_OK;
}

static int count(void *context) {
    reader *in = context;
    return go_on(in, json_tree_count(&in->tree, in->error));
}

/* NULL means that memory ran out. */
static int add(reader *in, json_object *value) {
    return go_on(in,
                 value ? json_tree_add(&in->tree, value, in->error) : FR_FAIL_MEMORY(in->error));
}

static int add_and_open(reader *in, json_object *container) {
    return add(in, container) && go_on(in, json_tree_open(&in->tree, container, in->error));
}

static json_object *new_number(const char *text) {
    char *end;
    errno = 0;
    if (*text == '-') {
        long long integer = strtoll(text, &end, 10);
        if (!*end && !errno) {
            return json_object_new_int64(integer);
        }
    } else {
        unsigned long long integer = strtoull(text, &end, 10);
        if (!*end && !errno) {
            return json_object_new_uint64(integer);
        }
    }
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", NULL);
    if (!plain) {
        return NULL;
    }
    double real = strtod_l(text, NULL, plain);
    freelocale(plain);
    return json_object_new_double_s(real, text);
}

static int on_number(void *context, const char *text, size_t size) {
    reader *in = context;
    if (in->only_counts) {
        return count(in);
    }
    span spelled = in->word.size > 0 ? in->word : (span){text, size};
    in->digits.count = 0;
    bool kept = ARRAY_APPEND(&in->digits, spelled.data, spelled.size) && ARRAY_PUSH(&in->digits, 0);
    return add(in, kept ? new_number(in->digits.items) : NULL);
}

static int on_null(void *context) {
    reader *in = context;
    return in->only_counts ? count(in) : go_on(in, json_tree_add(&in->tree, NULL, in->error));
}

static int on_bool(void *context, int value) {
    reader *in = context;
    return in->only_counts ? count(in) : add(in, json_object_new_boolean(value));
}

static int on_string(void *context, const unsigned char *text, size_t size) {
    reader *in = context;
    return in->only_counts ? count(in)
                           : add(in, json_object_new_string_len((const char *)text, (int)size));
}

static int on_key(void *context, const unsigned char *text, size_t size) {
    reader *in = context;
    span key = {(const char *)text, size};
    return in->only_counts || go_on(in, json_tree_set_key(&in->tree, key, in->error));
}

static int on_map(void *context) {
    reader *in = context;
    return in->only_counts ? count(in) : add_and_open(in, json_object_new_object());
}

static int on_list(void *context) {
    reader *in = context;
    return in->only_counts ? count(in) : add_and_open(in, json_object_new_array_ext(2));
}

static int on_close(void *context) {
    reader *in = context;
    in->tree.depth -= !in->only_counts;
    return true;
}

static fr_status read_pass(reader *in, span text, bool only_counts) {
    static const yajl_callbacks callbacks = {
        .yajl_null = on_null,
        .yajl_boolean = on_bool,
        .yajl_number = on_number,
        .yajl_string = on_string,
        .yajl_start_map = on_map,
        .yajl_map_key = on_key,
        .yajl_end_map = on_close,
        .yajl_start_array = on_list,
        .yajl_end_array = on_close,
    };
    in->only_counts = only_counts;
    in->tree.count = 0;
    FR_TRY(json_events_parse(text, next_piece, &callbacks, in, in->error));
    return in->status;
}

static fr_status read_tree(reader *in, span text, bool may_be_list) {
    if (text.size > MAX_JSON_BYTES) {
        return FR_FAIL(in->error, FR_BAD_FILE, "it has %zu bytes of JSON; the limit is %d",
                       text.size, MAX_JSON_BYTES);
    }
    FR_TRY(read_pass(in, text, true));
    FR_TRY(read_pass(in, text, false));
    json_type type = json_object_get_type(in->tree.root);
    return type == json_type_object || (may_be_list && type == json_type_array)
               ? FR_OK
               : FR_FAIL(in->error, FR_BAD_FILE, "it is not a JSON object%s",
                         may_be_list ? " or list" : "");
}

static fr_status parse(span text, const char *origin, bool may_be_list, json_object **object,
                       fr_error *error) {
    reader in = {.error = error};
    fr_status status = read_tree(&in, text, may_be_list);
    free(in.tree.key.items);
    free(in.digits.items);
    if (status == FR_OK) {
        *object = in.tree.root;
    } else {
        json_object_put(in.tree.root);
    }
    return blame_file(origin, status, error);
}

fr_status json_parse_object(const char *text, size_t size, const char *origin, json_object **object,
                            fr_error *error) {
    return parse((span){text, size}, origin, false, object, error);
}

static fr_status read_file(const char *path, bool may_be_list, json_object **object,
                           fr_error *error) {
    mapped_file file;
    FR_TRY(file_map(path, &file, error));
    fr_status status = parse((span){file.data, file.size}, path, may_be_list, object, error);
    file_unmap(&file);
    return status;
}

fr_status json_read(const char *folder, const char *name, int flags, json_object **object,
                    fr_error *error) {
    char *path;
    bool is_file;
    *object = NULL;
    fr_status status = path_inside(folder, name, &path, &is_file, error);
    if (status == FR_OK && (is_file || !(flags & JSON_OPTIONAL))) {
        status = read_file(path, flags & JSON_MAY_BE_LIST, object, error);
    }
    free(path);
    return status;
}
