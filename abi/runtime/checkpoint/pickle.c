#include "checkpoint/pickle.h"

#include "text/utf8.h"

#include <stdlib.h>

/* A tensor takes about 35 opcodes. An opcode adds at most one value, and links are counted too, so
 * these bound the memory. */
enum { MAX_OPCODES = 1 << 22, MAX_LINKS = MAX_OPCODES, MAX_TEXT_BYTES = 1024, MAX_MARKS = 64 };
enum { ORDERED_DICT = -2, NEWEST_PROTOCOL = 5 };

/* As Python's pickletools names them. */
enum opcode {
    APPEND = 'a',
    APPENDS = 'e',
    BINFLOAT = 'G',
    BINGET = 'h',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    BINPERSID = 'Q',
    BINPUT = 'q',
    BINSTRING = 'T',
    BINUNICODE = 'X',
    BUILD = 'b',
    EMPTY_DICT = '}',
    EMPTY_LIST = ']',
    EMPTY_TUPLE = ')',
    FRAME = 0x95,
    GLOBAL = 'c',
    LONG1 = 0x8A,
    LONG_BINGET = 'j',
    LONG_BINPUT = 'r',
    MARK = '(',
    MEMOIZE = 0x94,
    NEWFALSE = 0x89,
    NEWTRUE = 0x88,
    NONE = 'N',
    PROTO = 0x80,
    REDUCE = 'R',
    SETITEM = 's',
    SETITEMS = 'u',
    SHORT_BINSTRING = 'U',
    SHORT_BINUNICODE = 0x8C,
    STACK_GLOBAL = 0x93,
    STOP = '.',
    TUPLE = 't',
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
};

struct pickle_link {
    uint32_t value;
    uint32_t next;
};

typedef struct machine {
    byte_reader *in;
    pickle_allow_list *allowed;
    pickle *result;
    ARRAY(uint32_t) stack;
    ARRAY(uint32_t) memo; /* a value's index plus one, or zero for none */
    size_t marks[MAX_MARKS];
    int mark_count;
    size_t offset; /* of the current opcode */
    fr_error *error;
} machine;

static fr_status fail_corrupt(const machine *self, const char *reason) {
    return FR_FAIL(self->error, FR_BAD_FILE, "its pickle is corrupt at byte %zu: %s", self->offset,
                   reason);
}

static fr_status fail_too_large(const machine *self) {
    return FR_FAIL(self->error, FR_UNSUPPORTED, "its pickle has more than %d parts", MAX_OPCODES);
}

static pickle_value *value_at(const machine *self, size_t position) {
    return &self->result->values.items[self->stack.items[position]];
}

static fr_status push(machine *self, pickle_value value) {
    uint32_t index = (uint32_t)self->result->values.count;
    return ARRAY_PUSH(&self->result->values, value) && ARRAY_PUSH(&self->stack, index)
               ? FR_OK
               : FR_FAIL_MEMORY(self->error);
}

static fr_status push_integer(machine *self, int64_t integer) {
    return push(self, (pickle_value){PICKLE_INTEGER, .integer = integer});
}

static fr_status push_signed(machine *self, span bytes) {
    if (bytes.size > sizeof(int64_t)) {
        return push(self, (pickle_value){PICKLE_NUMBER, .text = bytes});
    }
    uint64_t bits = read_unsigned(&(byte_reader){bytes}, bytes.size);
    uint64_t sign = bytes.size > 0 ? (uint64_t)1 << (8 * bytes.size - 1) : 0;
    return push_integer(self, (int64_t)((bits ^ sign) - sign));
}

static fr_status push_text(machine *self, size_t size_bytes) {
    span text = read_bytes(self->in, read_unsigned(self->in, size_bytes));
    if (text.size > MAX_TEXT_BYTES) {
        return FR_FAIL(self->error, FR_UNSUPPORTED, "its pickle has a string of more than %d bytes",
                       MAX_TEXT_BYTES);
    }
    if (utf8_valid_size(text) < text.size || memchr(text.data, '\0', text.size)) {
        return fail_corrupt(self, "a string is not UTF-8, or holds NUL");
    }
    return push(self, (pickle_value){PICKLE_TEXT, .text = text});
}

/* Where the top `count` values start. They must lie above the latest mark. */
static fr_status find_top(const machine *self, size_t count, size_t *start) {
    size_t floor = self->mark_count > 0 ? self->marks[self->mark_count - 1] : 0;
    if (self->stack.count < floor + count) {
        return fail_corrupt(self, "an opcode lacks its operands");
    }
    *start = self->stack.count - count;
    return FR_OK;
}

static fr_status push_mark(machine *self) {
    if (self->mark_count == MAX_MARKS) {
        return FR_FAIL(self->error, FR_BAD_FILE, "its pickle is nested more than %d deep",
                       MAX_MARKS);
    }
    self->marks[self->mark_count++] = self->stack.count;
    return FR_OK;
}

/* Gives the number of values above the mark. */
static fr_status pop_mark(machine *self, size_t *count) {
    if (self->mark_count == 0) {
        return fail_corrupt(self, "an opcode lacks its mark");
    }
    *count = self->stack.count - self->marks[--self->mark_count];
    return FR_OK;
}

static fr_status add_item(machine *self, pickle_value *container, uint32_t item) {
    pickle *result = self->result;
    uint32_t link = (uint32_t)result->links.count;
    if (link == MAX_LINKS) {
        return fail_too_large(self);
    }
    if (!ARRAY_PUSH(&result->links, (struct pickle_link){item})) {
        return FR_FAIL_MEMORY(self->error);
    }
    if (container->count++ == 0) {
        container->first_link = link;
    } else {
        result->links.items[container->last_link].next = link;
    }
    container->last_link = link;
    return FR_OK;
}

static fr_status move_items(machine *self, size_t start, pickle_value *container) {
    for (size_t i = start; i < self->stack.count; i++) {
        FR_TRY(add_item(self, container, self->stack.items[i]));
    }
    self->stack.count = start;
    return FR_OK;
}

/* Replaces the top values with a new one that holds them. */
static fr_status wrap(machine *self, pickle_kind kind, size_t count) {
    size_t start;
    pickle_value container = {kind};
    FR_TRY(find_top(self, count, &start));
    FR_TRY(move_items(self, start, &container));
    return push(self, container);
}

/* Moves the top values into the one below them. */
static fr_status extend(machine *self, pickle_kind kind, size_t count) {
    size_t start;
    FR_TRY(find_top(self, count + 1, &start));
    if (value_at(self, start)->kind != kind || (kind == PICKLE_DICT && count % 2 != 0)) {
        return fail_corrupt(self, "items do not fit their container");
    }
    return move_items(self, start + 1, value_at(self, start));
}

static fr_status remember(machine *self, uint64_t key) {
    size_t top;
    FR_TRY(find_top(self, 1, &top));
    if (key >= MAX_OPCODES) {
        return fail_corrupt(self, "a memo key is out of range");
    }
    while (self->memo.count <= key) {
        if (!ARRAY_PUSH(&self->memo, 0)) {
            return FR_FAIL_MEMORY(self->error);
        }
    }
    self->memo.items[key] = self->stack.items[top] + 1;
    return FR_OK;
}

static fr_status recall(machine *self, uint64_t key) {
    if (!self->memo.items || key >= self->memo.count || self->memo.items[key] == 0) {
        return fail_corrupt(self, "a memo key was never set");
    }
    return ARRAY_PUSH(&self->stack, self->memo.items[key] - 1) ? FR_OK
                                                               : FR_FAIL_MEMORY(self->error);
}

static fr_status push_global(machine *self, span module, span name) {
    bool is_dict =
        span_equals(module, SPAN("collections")) && span_equals(name, SPAN("OrderedDict"));
    int number = is_dict ? ORDERED_DICT : self->allowed(module, name);
    if (number == -1) {
        return FR_FAIL(self->error, FR_UNSUPPORTED,
                       "its pickle needs %.*s.%.*s; only a dictionary of plain tensors is read, "
                       "and no code is run",
                       QUOTED(module), QUOTED(name));
    }
    return push(self, (pickle_value){PICKLE_GLOBAL, .integer = number});
}

static span read_line(byte_reader *in) {
    const char *end = memchr(in->rest.data, '\n', in->rest.size);
    span line = read_bytes(in, end ? (size_t)(end - in->rest.data) : in->rest.size);
    read_bytes(in, 1);
    return line;
}

static fr_status read_global(machine *self) {
    span module = read_line(self->in);
    return push_global(self, module, read_line(self->in));
}

static fr_status pop_global(machine *self) {
    size_t start;
    FR_TRY(find_top(self, 2, &start));
    pickle_value module = *value_at(self, start);
    pickle_value name = *value_at(self, start + 1);
    if (module.kind != PICKLE_TEXT || name.kind != PICKLE_TEXT) {
        return fail_corrupt(self, "a global's name is not a string");
    }
    self->stack.count = start;
    return push_global(self, module.text, name.text);
}

/* Python 3 passes no argument and sets the items later. Python 2 passed a list of [key, value]. */
static fr_status push_ordered_dict(machine *self, const pickle_value *arguments) {
    const pickle *result = self->result;
    pickle_value dict = {PICKLE_DICT};
    pickle_cursor given = pickle_items(result, arguments, PICKLE_TUPLE);
    const pickle_value *list = pickle_next(&given);
    bool fits = arguments->count == 0 || (arguments->count == 1 && list->kind == PICKLE_LIST);
    for (pickle_cursor pairs = pickle_items(result, list, PICKLE_LIST); fits && pairs.left > 0;) {
        pickle_cursor pair = pickle_items(result, pickle_next(&pairs), PICKLE_LIST);
        fits = pair.left == 2;
        while (fits && pair.left > 0) {
            FR_TRY(add_item(self, &dict, (uint32_t)(pickle_next(&pair) - result->values.items)));
        }
    }
    return fits ? push(self, dict) : fail_corrupt(self, "an OrderedDict has the wrong arguments");
}

static fr_status reduce(machine *self) {
    size_t start;
    FR_TRY(find_top(self, 2, &start));
    const pickle_value *function = value_at(self, start);
    const pickle_value *arguments = value_at(self, start + 1);
    if (function->kind != PICKLE_GLOBAL || arguments->kind != PICKLE_TUPLE) {
        return fail_corrupt(self, "a call lacks its function or its arguments");
    }
    if (function->integer != ORDERED_DICT) {
        return wrap(self, PICKLE_CALL, 2);
    }
    self->stack.count = start;
    return push_ordered_dict(self, arguments);
}

/* A state dictionary's one attribute is _metadata, the versions of its modules. */
static fr_status drop_attributes(machine *self) {
    size_t start;
    FR_TRY(find_top(self, 2, &start));
    if (value_at(self, start)->kind != PICKLE_DICT) {
        return FR_FAIL(self->error, FR_UNSUPPORTED,
                       "its pickle sets the state of something other than a dictionary");
    }
    self->stack.count--;
    return FR_OK;
}

static fr_status check_protocol(const machine *self, uint64_t protocol) {
    return protocol <= NEWEST_PROTOCOL
               ? FR_OK
               : FR_FAIL(self->error, FR_UNSUPPORTED, "pickle protocol %d is not supported",
                         (int)protocol);
}

static fr_status stop(machine *self) {
    if (self->stack.count != 1 || self->mark_count > 0) {
        return fail_corrupt(self, "it does not end with one value");
    }
    self->result->root = value_at(self, 0);
    return FR_OK;
}

static fr_status apply_since_mark(machine *self, fr_status (*apply)(machine *, pickle_kind, size_t),
                                  pickle_kind kind) {
    size_t count;
    FR_TRY(pop_mark(self, &count));
    return apply(self, kind, count);
}

static fr_status apply_opcode(machine *self, int opcode) {
    byte_reader *in = self->in;
    switch (opcode) {
    case PROTO:
        return check_protocol(self, read_unsigned(in, 1));
    case FRAME: /* only a hint for buffering */
        read_bytes(in, 8);
        return FR_OK;
    case STOP:
        return stop(self);
    case MARK:
        return push_mark(self);
    case NONE:
        return push(self, (pickle_value){PICKLE_NONE});
    case NEWFALSE:
    case NEWTRUE:
        return push_integer(self, opcode == NEWTRUE);
    case BININT1:
    case BININT2:
        return push_integer(self, (int64_t)read_unsigned(in, opcode == BININT1 ? 1 : 2));
    case BININT:
    case LONG1:
        return push_signed(self, read_bytes(in, opcode == BININT ? 4 : read_unsigned(in, 1)));
    case BINFLOAT:
        return push(self, (pickle_value){PICKLE_NUMBER, .text = read_bytes(in, 8)});
    case SHORT_BINSTRING:
    case SHORT_BINUNICODE:
        return push_text(self, 1);
    case BINSTRING:
    case BINUNICODE:
        return push_text(self, 4);
    case EMPTY_DICT:
        return wrap(self, PICKLE_DICT, 0);
    case EMPTY_LIST:
        return wrap(self, PICKLE_LIST, 0);
    case EMPTY_TUPLE:
        return wrap(self, PICKLE_TUPLE, 0);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        return wrap(self, PICKLE_TUPLE, (size_t)opcode - TUPLE1 + 1);
    case TUPLE:
        return apply_since_mark(self, wrap, PICKLE_TUPLE);
    case APPEND:
        return extend(self, PICKLE_LIST, 1);
    case APPENDS:
        return apply_since_mark(self, extend, PICKLE_LIST);
    case SETITEM:
        return extend(self, PICKLE_DICT, 2);
    case SETITEMS:
        return apply_since_mark(self, extend, PICKLE_DICT);
    case BINPUT:
    case LONG_BINPUT:
        return remember(self, read_unsigned(in, opcode == BINPUT ? 1 : 4));
    case MEMOIZE:
        return remember(self, self->memo.count);
    case BINGET:
    case LONG_BINGET:
        return recall(self, read_unsigned(in, opcode == BINGET ? 1 : 4));
    case GLOBAL:
        return read_global(self);
    case STACK_GLOBAL:
        return pop_global(self);
    case REDUCE:
        return reduce(self);
    case BUILD:
        return drop_attributes(self);
    case BINPERSID:
        return wrap(self, PICKLE_PERSISTENT, 1);
    default:
        return FR_FAIL(self->error, FR_UNSUPPORTED,
                       "its pickle has the opcode 0x%02X at byte %zu, which is not read",
                       (unsigned)opcode, self->offset);
    }
}

static fr_status run(machine *self) {
    const char *start = self->in->rest.data;
    for (int done = 0; !self->result->root; done++) {
        if (done == MAX_OPCODES) {
            return fail_too_large(self);
        }
        self->offset = (size_t)(self->in->rest.data - start);
        fr_status status = apply_opcode(self, (int)read_unsigned(self->in, 1));
        if (self->in->overran) {
            return FR_FAIL(self->error, FR_BAD_FILE, "it is truncated inside its pickle");
        }
        FR_TRY(status);
    }
    return FR_OK;
}

fr_status pickle_read(byte_reader *in, pickle_allow_list *allowed, pickle *result,
                      fr_error *error) {
    *result = (pickle){0};
    machine self = {in, allowed, result, .error = error};
    fr_status status = run(&self);
    free(self.stack.items);
    free(self.memo.items);
    return status;
}

void pickle_release(pickle *result) {
    free(result->values.items);
    free(result->links.items);
    *result = (pickle){0};
}

pickle_cursor pickle_items(const pickle *source, const pickle_value *value, pickle_kind kind) {
    return value->kind == kind ? (pickle_cursor){source, value->first_link, value->count}
                               : (pickle_cursor){source};
}

const pickle_value *pickle_next(pickle_cursor *items) {
    static const pickle_value none = {PICKLE_NONE};
    if (items->left == 0) {
        return &none;
    }
    struct pickle_link link = items->source->links.items[items->link];
    items->link = link.next;
    items->left--;
    return &items->source->values.items[link.value];
}
