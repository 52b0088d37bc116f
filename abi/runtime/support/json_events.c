#include "support/json_events.h"

#include <setjmp.h>
#include <stdlib.h>

enum { MAX_BLOCKS = 16 };

/* yajl never checks an allocation. So a failed one jumps out of it, and its few blocks are listed
 * here to be freed without it. */
typedef struct parser_memory {
    void *blocks[MAX_BLOCKS];
    jmp_buf exhausted;
} parser_memory;

static void **find_block(parser_memory *memory, const void *block) {
    for (int i = 0; i < MAX_BLOCKS; i++) {
        if (memory->blocks[i] == block) {
            return &memory->blocks[i];
        }
    }
    longjmp(memory->exhausted, 1);
}

static void *resize_block(void *context, void *block, size_t size) {
    parser_memory *memory = context;
    void **entry = find_block(memory, block);
    void *resized = realloc(block, size);
    if (!resized) {
        longjmp(memory->exhausted, 1);
    }
    *entry = resized;
    return resized;
}

static void *allocate_block(void *context, size_t size) {
    return resize_block(context, NULL, size);
}

static void free_block(void *context, void *block) {
    *find_block(context, block) = NULL;
    free(block);
}

static fr_status fail_with_syntax(yajl_handle parser, size_t offset, fr_error *error) {
    const char *reason = (const char *)yajl_get_error(parser, 0, NULL, 0);
    return FR_FAIL(error, FR_BAD_FILE, "not valid JSON at byte %zu (%.*s)", offset,
                   (int)strcspn(reason, "\n"), reason);
}

static fr_status feed(yajl_handle parser, span text, json_feeder *feeder, void *context,
                      fr_error *error) {
    span byte_order_mark = SPAN("\xEF\xBB\xBF");
    size_t offset = span_starts_with(text, byte_order_mark) ? byte_order_mark.size : 0;
    yajl_config(parser, yajl_dont_validate_strings, 1);
    yajl_status status = yajl_status_ok;
    while (status == yajl_status_ok && offset < text.size) {
        span piece = feeder(context, span_from(text, offset));
        status = yajl_parse(parser, (const unsigned char *)piece.data, piece.size);
        offset += status == yajl_status_ok ? piece.size : yajl_get_bytes_consumed(parser);
    }
    if (status == yajl_status_ok && yajl_complete_parse(parser) != yajl_status_ok) {
        return FR_FAIL(error, FR_BAD_FILE, "not valid JSON: it ends early, at byte %zu", offset);
    }
    return status == yajl_status_error ? fail_with_syntax(parser, offset, error) : FR_OK;
}

static fr_status parse_within(parser_memory *memory, span text, json_feeder *feeder,
                              const yajl_callbacks *callbacks, void *context, fr_error *error) {
    if (setjmp(memory->exhausted)) {
        return FR_FAIL_MEMORY(error);
    }
    yajl_alloc_funcs allocator = {allocate_block, resize_block, free_block, memory};
    return feed(yajl_alloc(callbacks, &allocator, context), text, feeder, context, error);
}

fr_status json_events_parse(span text, json_feeder *feeder, const yajl_callbacks *callbacks,
                            void *context, fr_error *error) {
    parser_memory memory = {0};
    fr_status status = parse_within(&memory, text, feeder, callbacks, context, error);
    for (int i = 0; i < MAX_BLOCKS; i++) {
        free(memory.blocks[i]);
    }
    return status;
}
