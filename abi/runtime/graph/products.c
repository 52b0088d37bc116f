#include "graph/products.h"

#include "graph/builder.h"

#include <stdlib.h>

const tensor *product_matrix(const graph *model, node_id id) {
    const node *n = graph_node(model, id > 0 && id < model->logits ? id : 0);
    n = n->kind == NODE_SLICE ? graph_node(model, n->inputs[0]) : n;
    return n->kind == NODE_LINEAR ? graph_tensor(model, n->linear.matrix) : NULL;
}

/* A copy of the name in a spelling, of which 0 is its own. False if memory ran out. */
static bool spell(const graph *model, size_t which, const char *name, char **copy) {
    char other[MAX_STORED_NAME];
    bool applies = which == 0 || respell(&model->table->spellings.items[which - 1], name, other);
    *copy = applies ? strdup(which ? other : name) : NULL;
    return !applies || *copy;
}

static bool add_product(product_list *list, const graph *model, const char *name, node_id id) {
    for (size_t i = 0; i <= model->table->spellings.count; i++) {
        char *copy;
        if (!ARRAY_RESERVE(&list->products, 1) || !spell(model, i, name, &copy)) {
            return false;
        }
        if (copy) {
            list->products.items[list->products.count++] = (fr_product){
                copy, id, product_matrix(model, id)->columns, graph_node(model, id)->width};
        }
    }
    return true;
}

/* Empty for a slice, and for a matrix that is not a module's weight. */
static void name_by_weight(const graph *model, node_id id, char name[FR_MAX_NAME]) {
    const node *n = graph_node(model, id);
    const char *weight = product_matrix(model, id)->name;
    const char *suffix = weight ? strrchr(weight, '.') : NULL;
    bool named = n->kind == NODE_LINEAR && !n->linear.whole && suffix && !strcmp(suffix, ".weight");
    (void)snprintf(name, FR_MAX_NAME, "%.*s", named ? (int)(suffix - weight) : 0,
                   named ? weight : "");
}

static bool add_products(product_list *list, const graph *model) {
    char name[FR_MAX_NAME];
    for (node_id id = 1; id < model->logits; id++) {
        if (product_matrix(model, id)) {
            name_by_weight(model, id, name);
            if (*name && !add_product(list, model, name, id)) {
                return false;
            }
        }
    }
    json_object_iter named;
    json_object_object_foreachC(model->values_by_name, named) {
        node_id id = json_object_get_int(named.val);
        if (product_matrix(model, id)) {
            name_by_weight(model, id, name);
            if (strcmp(name, named.key) != 0 && !add_product(list, model, named.key, id)) {
                return false;
            }
        }
    }
    return true;
}

static bool add_ignored(product_list *list, const graph *model) {
    const tensor_table *table = model->table;
    for (size_t p = 0; p < table->ignored_patterns.count; p++) {
        for (size_t i = 0; i <= table->spellings.count; i++) {
            char *copy;
            if (!ARRAY_RESERVE(&list->ignored, 1) ||
                !spell(model, i, table->ignored_patterns.items[p], &copy)) {
                return false;
            }
            list->ignored.items[list->ignored.count] = copy;
            list->ignored.count += copy != NULL;
        }
    }
    return ARRAY_PUSH(&list->ignored, NULL);
}

bool product_list_make(product_list *list, const graph *model) {
    *list = (product_list){0};
    return add_products(list, model) && add_ignored(list, model);
}

void product_list_free(product_list *list) {
    for (size_t i = 0; i < list->products.count; i++) {
        free((char *)list->products.items[i].name);
    }
    for (size_t i = 0; i < list->ignored.count; i++) {
        free(list->ignored.items[i]);
    }
    free(list->products.items);
    free((void *)list->ignored.items);
}
