#include "text/document.h"

#include "support/json_events.h"
#include "support/json_tree.h"
#include "text/json_number.h"
#include "text/utf8.h"

#include <limits.h>
#include <stdlib.h>

enum { LEAST_CHUNK_BYTES = 1 << 20, CHUNKS_PER_FILE = 32 };

typedef enum event_kind {
    OPEN_OBJECT,
    OPEN_LIST,
    CLOSE,
    STRING,
    INTEGER,
    REAL,
    BOOL,
    NIL
} event_kind;

typedef struct event {
    event_kind kind;
    span text;
    int64_t integer;
    double real;
} event;

typedef struct reader reader;
typedef fr_status event_handler(reader *in, const event *next);

struct reader {
    tokenizer_document *document;
    event_handler *handle;
    span file;
    span chunk; /* being parsed */
    json_tree tree;
    size_t merge_count;
    size_t scored_count;
    fr_status status;
    fr_error *error;
};

static event_handler handle_tree, handle_merge, handle_scored_tokens;

static fr_status handle_vocabulary(reader *in, const event *next) {
    if (next->kind == CLOSE) {
        in->handle = handle_tree;
        return FR_OK;
    }
    span text = buffer_span(&in->tree.key);
    if (next->kind != INTEGER) {
        return FR_FAIL(in->error, FR_BAD_FILE, "model.vocab: the id of \"%.*s\" is not an integer",
                       QUOTED(text));
    }
    return vocabulary_add(&in->document->tokens, text, next->integer, in->error);
}

static fr_status reject_scored_token(reader *in) {
    return FR_FAIL(in->error, FR_BAD_FILE, "model.vocab: entry %zu is not a token and its score",
                   in->scored_count);
}

static fr_status handle_scored_token(reader *in, const event *next) {
    tokenizer_document *document = in->document;
    bool has_text = document->tokens.ids.count > in->scored_count;
    bool has_score = document->scores.count > in->scored_count;
    if (next->kind == STRING && !has_text) {
        return vocabulary_append(&document->tokens, next->text, in->error);
    }
    if ((next->kind == REAL || next->kind == INTEGER) && has_text && !has_score) {
        return ARRAY_PUSH(&document->scores, next->real) ? FR_OK : FR_FAIL_MEMORY(in->error);
    }
    if (next->kind != CLOSE || !has_score) {
        return reject_scored_token(in);
    }
    in->scored_count++;
    in->handle = handle_scored_tokens;
    return FR_OK;
}

static fr_status handle_scored_tokens(reader *in, const event *next) {
    in->handle = next->kind == CLOSE ? handle_tree : handle_scored_token;
    return next->kind == CLOSE || next->kind == OPEN_LIST ? FR_OK : reject_scored_token(in);
}

static fr_status reject_merge(reader *in) {
    return FR_FAIL(in->error, FR_BAD_FILE, "model.merges: entry %zu is not a pair of tokens",
                   in->merge_count);
}

/* The spelling ["left", "right"]. */
static fr_status handle_merge_pair(reader *in, const event *next) {
    text_list *merges = &in->document->merges;
    if (next->kind == STRING) {
        return text_list_add(merges, next->text, in->error);
    }
    if (next->kind != CLOSE || merges->ends.count != 2 * (in->merge_count + 1)) {
        return reject_merge(in);
    }
    in->merge_count++;
    in->handle = handle_merge;
    return FR_OK;
}

/* The spelling "left right". */
static fr_status add_merge_line(reader *in, span line) {
    if (span_starts_with(line, SPAN("#version"))) {
        return FR_OK;
    }
    const char *space = memchr(line.data, ' ', line.size);
    if (!space || space != memrchr(line.data, ' ', line.size)) {
        return reject_merge(in);
    }
    size_t middle = (size_t)(space - line.data);
    in->merge_count++;
    FR_TRY(text_list_add(&in->document->merges, span_between(line, 0, middle), in->error));
    return text_list_add(&in->document->merges, span_from(line, middle + 1), in->error);
}

static fr_status handle_merge(reader *in, const event *next) {
    switch (next->kind) {
    case STRING:
        return add_merge_line(in, next->text);
    case OPEN_LIST:
        in->handle = handle_merge_pair;
        return FR_OK;
    case CLOSE:
        in->handle = handle_tree;
        return FR_OK;
    default:
        return reject_merge(in);
    }
}

static json_object *new_value(const event *next) {
    switch (next->kind) {
    case OPEN_OBJECT:
        return json_object_new_object();
    case OPEN_LIST:
        return json_object_new_array();
    case STRING:
        return json_object_new_string_len(next->text.data, (int)next->text.size);
    case INTEGER:
        return json_object_new_int64(next->integer);
    case REAL:
        return json_object_new_double(next->real);
    case BOOL:
        return json_object_new_boolean(next->integer != 0);
    default:
        return NULL;
    }
}

static bool is_model_key(const json_tree *tree, span key) {
    return tree->depth == 2 && tree->open[1] == json_object_object_get(tree->root, "model") &&
           json_object_is_type(tree->open[1], json_type_object) &&
           span_equals(buffer_span(&tree->key), key);
}

static fr_status descend(reader *in, json_object *container, event_kind kind) {
    if (is_model_key(&in->tree, SPAN("vocab"))) {
        in->handle = kind == OPEN_OBJECT ? handle_vocabulary : handle_scored_tokens;
    } else if (kind == OPEN_LIST && is_model_key(&in->tree, SPAN("merges"))) {
        in->handle = handle_merge;
    } else {
        return json_tree_open(&in->tree, container, in->error);
    }
    return FR_OK;
}

static fr_status handle_tree(reader *in, const event *next) {
    json_tree *tree = &in->tree;
    if (next->kind == CLOSE) {
        tree->depth--;
        return FR_OK;
    }
    if (tree->depth > 0 && tree->key.items && strlen(tree->key.items) == tree->key.count &&
        json_object_object_get_ex(tree->open[tree->depth - 1], tree->key.items, NULL)) {
        return FR_FAIL(in->error, FR_BAD_FILE, "the key \"%.200s\" appears twice", tree->key.items);
    }
    json_object *value = new_value(next);
    if (!value && next->kind != NIL) {
        return FR_FAIL_MEMORY(in->error);
    }
    FR_TRY(json_tree_add(tree, value, in->error));
    bool opens = next->kind == OPEN_OBJECT || next->kind == OPEN_LIST;
    return opens ? descend(in, value, next->kind) : FR_OK;
}

/* yajl's own check lets overlong forms and surrogates through. */
static fr_status check_string(reader *in, span text) {
    if (text.size > INT_MAX || utf8_valid_size(text) != text.size) {
        return FR_FAIL(in->error, FR_BAD_FILE, "the string that starts \"%.*s\" is not UTF-8",
                       QUOTED(text));
    }
    return FR_OK;
}

static fr_status keep_key(reader *in, span key) {
    FR_TRY(check_string(in, key));
    return json_tree_set_key(&in->tree, key, in->error);
}

static int deliver(void *context, event next) {
    reader *in = context;
    in->status = next.kind == STRING ? check_string(in, next.text) : FR_OK;
    if (in->status == FR_OK) {
        in->status = in->handle(in, &next);
    }
    return in->status == FR_OK;
}

static int on_key(void *context, const unsigned char *text, size_t size) {
    reader *in = context;
    in->status = keep_key(in, (span){(const char *)text, size});
    return in->status == FR_OK;
}

static int on_string(void *in, const unsigned char *text, size_t size) {
    return deliver(in, (event){STRING, .text = {(const char *)text, size}});
}

static int on_number(void *context, const char *text, size_t size) {
    reader *in = context;
    json_number number;
    in->status = json_number_read((span){text, size}, &number, in->error);
    return in->status == FR_OK &&
           deliver(in, (event){number.is_integer ? INTEGER : REAL, .integer = number.integer,
                               .real = number.real});
}

static int on_bool(void *in, int value) { return deliver(in, (event){BOOL, .integer = value}); }
static int on_null(void *in) { return deliver(in, (event){NIL}); }
static int on_object(void *in) { return deliver(in, (event){OPEN_OBJECT}); }
static int on_list(void *in) { return deliver(in, (event){OPEN_LIST}); }
static int on_close(void *in) { return deliver(in, (event){CLOSE}); }

/* Only one chunk of the file stays in memory. They are few, because yajl reads a string again for
 * each chunk that it spans. */
static span next_chunk(void *context, span rest) {
    reader *in = context;
    file_drop_pages(in->chunk.data, in->chunk.size);
    size_t share = in->file.size / CHUNKS_PER_FILE;
    size_t size = share > LEAST_CHUNK_BYTES ? share : LEAST_CHUNK_BYTES;
    in->chunk = span_between(rest, 0, size < rest.size ? size : rest.size);
    return in->chunk;
}

fr_status document_parse(const mapped_file *file, tokenizer_document *document, fr_error *error) {
    static const yajl_callbacks callbacks = {
        .yajl_null = on_null,
        .yajl_boolean = on_bool,
        .yajl_number = on_number,
        .yajl_string = on_string,
        .yajl_start_map = on_object,
        .yajl_map_key = on_key,
        .yajl_end_map = on_close,
        .yajl_start_array = on_list,
        .yajl_end_array = on_close,
    };
    *document = (tokenizer_document){0};
    reader in = {document, handle_tree, {file->data, file->size}, .error = error};
    fr_status status = json_events_parse(in.file, next_chunk, &callbacks, &in, error);
    document->root = in.tree.root;
    free(in.tree.key.items);
    return status != FR_OK ? status : in.status;
}

void document_release(tokenizer_document *document) {
    json_object_put(document->root);
    vocabulary_release(&document->tokens);
    free(document->scores.items);
    text_list_release(&document->merges);
}
