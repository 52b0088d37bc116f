#include "checkpoint/weight_names.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

static bool add(weight_names *names, const tensor_table *table, weight_alias place, bool is_alias) {
    for (size_t i = 0; i <= table->spellings.count; i++) {
        char other[MAX_STORED_NAME];
        if (i > 0 && !respell(&table->spellings.items[i - 1], place.name, other)) {
            continue;
        }
        weight_name added = {place, is_alias, i > 0};
        added.place.name = strdup(i > 0 ? other : place.name);
        if (!added.place.name || !ARRAY_PUSH(names, added)) {
            free(added.place.name);
            return false;
        }
    }
    return true;
}

/* Of equal names, the most direct come first. */
static int in_order(const void *left, const void *right) {
    const weight_name *one = left;
    const weight_name *other = right;
    int by_text = strcmp(one->place.name, other->place.name);
    return by_text
               ? by_text
               : 2 * (one->is_alias - other->is_alias) + one->is_respelled - other->is_respelled;
}

fr_status weight_names_list(weight_names *names, const tensor_table *table, fr_error *error) {
    bool listed = true;
    for (size_t i = 0; listed && i < table->tensors.count; i++) {
        const tensor *each = &table->tensors.items[i];
        listed = each->kind != TENSOR_WEIGHT ||
                 add(names, table, (weight_alias){each->name, i, each->rows, 0}, false);
    }
    for (size_t i = 0; listed && i < table->aliases.count; i++) {
        listed = add(names, table, table->aliases.items[i], true);
    }
    if (names->count > 1) {
        qsort(names->items, names->count, sizeof *names->items, in_order);
    }
    return listed ? FR_OK : FR_FAIL_MEMORY(error);
}

void weight_names_release(weight_names *names) {
    for (size_t i = 0; i < names->count; i++) {
        free(names->items[i].place.name);
    }
    free(names->items);
    *names = (weight_names){0};
}

static name_match find_text(const weight_names *names, const char *text, int32_t piece) {
    size_t first = 0;
    for (size_t end = names->count; first < end;) {
        size_t middle = first + (end - first) / 2;
        if (strcmp(names->items[middle].place.name, text) < 0) {
            first = middle + 1;
        } else {
            end = middle;
        }
    }
    if (first == names->count || strcmp(names->items[first].place.name, text) != 0) {
        return (name_match){0};
    }
    name_match found = {&names->items[first], 1, piece};
    while (first + found.count < names->count &&
           in_order(found.names, found.names + found.count) == 0) {
        found.count++;
    }
    return found;
}

static bool has_piece(const tensor_table *table, name_match match) {
    for (size_t i = 0; i < match.count; i++) {
        if (match.piece >= table->tensors.items[match.names[i].place.tensor].stacked) {
            return false;
        }
    }
    return match.count > 0;
}

name_match weight_names_find(const weight_names *names, const tensor_table *table,
                             const char *name) {
    static const char digits[] = "0123456789";
    enum { MOST_DIGITS = 9 };
    name_match found = find_text(names, name, -1);
    for (const char *at = strpbrk(name, digits); at && !found.count;) {
        size_t length = strspn(at, digits);
        char starred[MAX_STORED_NAME];
        if (length <= MOST_DIGITS && (length == 1 || *at != '0') &&
            snprintf(starred, sizeof starred, "%.*s*%s", (int)(at - name), name, at + length) <
                MAX_STORED_NAME) {
            found = find_text(names, starred, (int32_t)strtol(at, NULL, 10));
            found.count = has_piece(table, found) ? found.count : 0;
        }
        at = strpbrk(at + length, digits);
    }
    return found;
}
