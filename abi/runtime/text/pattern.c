#include "text/pattern.h"

#include "text/regex_dialect.h"
#include "text/utf8.h"

#include <stdlib.h>

enum {
    FIRST_STACK_BYTES = 1 << 20,
    MAX_STACK_BYTES = 1 << 30,
    /* One search gets work in proportion to the text: enough to back out of a run of any length,
     * while an expression that backtracks exponentially still ends. */
    BASE_MATCH_LIMIT = 10 * 1000 * 1000,
    MATCH_LIMIT_PER_BYTE = 64,
};

static fr_status fail_with_code(int code, fr_error *error) {
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED) {
        return FR_FAIL_MEMORY(error);
    }
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(code, reason, sizeof reason);
    return FR_FAIL(error, FR_UNSUPPORTED, "%s", (const char *)reason);
}

static fr_status compile_translated(span translated, pcre2_code **regex, fr_error *error) {
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (!context) {
        return FR_FAIL_MEMORY(error);
    }
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    int code;
    PCRE2_SIZE offset;
    *regex =
        pcre2_compile((PCRE2_SPTR)translated.data, translated.size,
                      PCRE2_UTF | PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE, &code, &offset, context);
    pcre2_compile_context_free(context);
    if (!*regex) {
        return fail_with_code(code, error);
    }
    /* Where executable memory is forbidden this fails, and PCRE2's interpreter does the work. */
    (void)pcre2_jit_compile(*regex, PCRE2_JIT_COMPLETE);
    return FR_OK;
}

void pattern_compile(fields *in, span regex, pattern *result) {
    *result = (pattern){regex};
    text_buffer translated = {0};
    fr_error cause;
    fr_status status = regex_translate(regex, &translated, &cause);
    if (status == FR_OK) {
        status = compile_translated(buffer_span(&translated), &result->regex, &cause);
    }
    free(translated.items);
    if (status != FR_OK) {
        fields_fail(in, status, "%s, in the regex %.*s", cause.message, QUOTED(regex));
    }
}

void pattern_read(fields *in, pattern *result) {
    json_object *choice = fields_required(in, "pattern", json_type_object);
    json_object *literal = json_object_object_get(choice, "String");
    json_object *source = literal ? literal : json_object_object_get(choice, "Regex");
    if (!json_object_is_type(source, json_type_string) || json_object_object_length(choice) != 1) {
        fields_fail(in, FR_BAD_FILE, "pattern must hold one String or one Regex");
    } else if (literal && json_span(literal).size > 0) {
        *result = (pattern){json_span(literal)};
    } else {
        pattern_compile(in, json_span(source), result);
    }
}

void pattern_release(pattern *compiled) { pcre2_code_free(compiled->regex); }

void match_memory_release(match_memory *memory) {
    pcre2_match_data_free(memory->data);
    pcre2_match_context_free(memory->context);
    pcre2_jit_stack_free(memory->stack);
}

static bool prepare_memory(match_memory *memory) {
    if (!memory->data) {
        memory->data = pcre2_match_data_create(1, NULL);
    }
    if (!memory->context) {
        memory->context = pcre2_match_context_create(NULL);
    }
    return memory->data && memory->context;
}

/* A repeated group needs stack for each turn, so a long match can outgrow the default 32 KiB. */
static bool grow_stack(match_memory *memory) {
    size_t size = memory->stack ? memory->stack_size * 4 : FIRST_STACK_BYTES;
    pcre2_jit_stack *stack = pcre2_jit_stack_create(size, size, NULL);
    if (!stack) {
        return false;
    }
    pcre2_jit_stack_assign(memory->context, NULL, stack);
    pcre2_jit_stack_free(memory->stack);
    memory->stack = stack;
    memory->stack_size = size;
    return true;
}

static int run_regex(const pcre2_code *regex, span text, size_t from, match_memory *memory) {
    if (!prepare_memory(memory)) {
        return PCRE2_ERROR_NOMEMORY;
    }
    uint64_t limit = BASE_MATCH_LIMIT + (uint64_t)MATCH_LIMIT_PER_BYTE * text.size;
    pcre2_set_match_limit(memory->context, limit < INT32_MAX ? (uint32_t)limit : INT32_MAX);
    for (;;) {
        /* PCRE2's UTF check would read the rest of the text again for every match. */
        int code = pcre2_match(regex, (PCRE2_SPTR)text.data, text.size, from, PCRE2_NO_UTF_CHECK,
                               memory->data, memory->context);
        if (code != PCRE2_ERROR_JIT_STACKLIMIT || memory->stack_size >= MAX_STACK_BYTES) {
            return code;
        }
        if (!grow_stack(memory)) {
            return PCRE2_ERROR_NOMEMORY;
        }
    }
}

typedef struct match {
    bool found;
    size_t start;
    size_t end;
} match;

static fr_status search(const pattern *sought, span text, size_t from, match_memory *memory,
                        match *result, fr_error *error) {
    *result = (match){0};
    if (!sought->regex) {
        span literal = sought->source;
        const char *found = memmem(text.data + from, text.size - from, literal.data, literal.size);
        if (found) {
            size_t start = (size_t)(found - text.data);
            *result = (match){true, start, start + literal.size};
        }
        return FR_OK;
    }
    int code = run_regex(sought->regex, text, from, memory);
    if (code >= 0) {
        const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(memory->data);
        *result = (match){true, bounds[0], bounds[1]};
    } else if (code != PCRE2_ERROR_NOMATCH) {
        fr_error cause;
        fr_status status = fail_with_code(code, &cause);
        return FR_FAIL(error, status, "the tokenizer's regex %.*s failed on this text: %s",
                       QUOTED(sought->source), cause.message);
    }
    return FR_OK;
}

fr_status pattern_scan(const pattern *sought, span text, match_memory *memory,
                       segment_visitor *visit, void *context, fr_error *error) {
    size_t visited = 0;
    size_t from = 0;
    bool after_match = false;
    while (from < text.size || from > visited) {
        match next;
        FR_TRY(search(sought, text, from, memory, &next, error));
        if (!next.found) {
            break;
        }
        /* An empty match does not count where the previous match ended. */
        if (after_match && next.end == visited) {
            utf8_next(text, &from);
            continue;
        }
        if (next.start > visited) {
            FR_TRY(visit(context, visited, next.start, false));
        }
        FR_TRY(visit(context, next.start, next.end, true));
        visited = from = next.end;
        after_match = true;
    }
    return visited < text.size ? visit(context, visited, text.size, false) : FR_OK;
}
