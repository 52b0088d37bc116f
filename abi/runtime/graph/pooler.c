/* Serving a pooler, behind ext/pooling.h. Its nodes follow the model's, in the same pass. */
#include "graph/builder.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

static void note_failure(graph *g, fr_status status, const fr_error *cause) {
    if (status != FR_OK) {
        builder_fail(g, status, "%s", cause->message);
    }
}

static bool may_look_for(graph *g, const char *relative) {
    if (!relative) {
        builder_fail(g, FR_PLUGIN_ERROR, "the pooler names a path that is null");
    }
    return relative && builder_ok(g);
}

/* From malloc; NULL and a fault if it cannot be. */
static char *inner_path(graph *g, const char *relative) {
    char *path = NULL;
    fr_error cause;
    if (may_look_for(g, relative)) {
        note_failure(g, path_inside(g->pooling.folder, relative, &path, NULL, &cause), &cause);
    }
    if (!builder_ok(g)) {
        free(path);
        return NULL;
    }
    return path;
}

/* Each file is kept, with its name, since the hook's strings point into it. */
static int32_t read_config(fr_graph *handle, const char *file) {
    graph *g = graph_of(handle);
    json_object *content = NULL;
    fr_error cause;
    if (may_look_for(g, file)) {
        int flags = JSON_OPTIONAL | JSON_MAY_BE_LIST;
        note_failure(g, json_read(g->pooling.folder, file, flags, &content, &cause), &cause);
    }
    json_object *name = builder_ok(g) ? json_object_new_string(file) : NULL;
    json_object *kept[] = {name, content};
    for (size_t i = 0; i < COUNT_OF(kept); i++) {
        if (!name || json_object_array_add(g->pooling.documents, kept[i]) != 0) {
            json_object_put(kept[i]);
            builder_fail_memory(g);
        }
    }
    g->config_section[0] = '\0';
    g->config = builder_ok(g) ? content : NULL;
    g->config_name = builder_ok(g) ? json_object_get_string(name) : "";
    return g->config != NULL;
}

static void add_weights(fr_graph *handle, const char *folder) {
    graph *g = graph_of(handle);
    char *path = inner_path(g, folder);
    char prefix[FR_MAX_NAME + 1];
    (void)snprintf(prefix, sizeof prefix, "%s%s", g->scope, g->scope[0] ? "." : "");
    const char *const noted[] = {folder, prefix};
    for (size_t i = 0; path && i < COUNT_OF(noted); i++) {
        json_object *text = json_object_new_string(noted[i]);
        if (!text || json_object_array_add(g->pooling.modules, text) != 0) {
            json_object_put(text);
            builder_fail_memory(g);
        }
    }
    if (path && g->pooling.files) {
        fr_error cause;
        note_failure(g, checkpoint_attach(g->pooling.files, path, prefix, &cause), &cause);
    }
    free(path);
}

static fr_value pool(fr_graph *handle, fr_pool_function function, fr_value x) {
    graph *g = graph_of(handle);
    int32_t width = builder_operand(g, x, "pool");
    if (function < FR_POOL_LAST || function > FR_POOL_WEIGHTED_MEAN) {
        return builder_fail(g, FR_PLUGIN_ERROR, "there is no pooling function %d", function);
    }
    if (function == FR_POOL_LAST) {
        return builder_dense(g, x); /* an output row is the last of its sequence */
    }
    g->whole_sequences = true;
    return builder_add(g, (node){NODE_POOL, width, 1, {x.id}, .pool = function});
}

static void add_prompt(fr_graph *handle, const char *name, const char *text, int32_t is_default) {
    graph *g = graph_of(handle);
    if (!name || !text) {
        builder_fail(g, FR_PLUGIN_ERROR, "add_prompt takes a name and a text");
        return;
    }
    json_object *copy = json_object_new_string(text);
    if (!copy || !json_insert(g->pooling.prompts, name, copy)) {
        json_object_put(copy);
        builder_fail_memory(g);
    }
    if (is_default) {
        free(g->pooling.default_prompt);
        g->pooling.default_prompt = strdup(name);
        if (!g->pooling.default_prompt) {
            builder_fail_memory(g);
        }
    }
}

static fr_status make_target(graph *g, fr_pooling_target *target, fr_error *error) {
    *target =
        (fr_pooling_target){FR_SIZED(fr_pooling_target), .read_config = read_config,
                            .add_weights = add_weights, .pool = pool, .add_prompt = add_prompt};
    g->pooling.documents = json_object_new_array();
    g->pooling.prompts = json_object_new_object();
    g->pooling.modules = json_object_new_array();
    return g->pooling.documents && g->pooling.prompts && g->pooling.modules ? FR_OK
                                                                            : FR_FAIL_MEMORY(error);
}

fr_status graph_locate_model(graph *g, char **path, fr_error *error) {
    fr_pooling_target target;
    FR_TRY(builder_start(g, error));
    FR_TRY(make_target(g, &target, error));
    g->sealed = true;
    *path = inner_path(g, g->pooling.hook->locate(&g->handle, &target));
    return graph_status(g, error);
}

static void finish(graph *g) {
    fr_pooler *made = &g->pooling.made;
    made->summary[sizeof made->summary - 1] = '\0';
    if (g->scope_lengths.count > 0 || made->max_tokens < 0) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "the pooler leaves a scope open, or a negative max_tokens");
    }
    g->logits = builder_dense(g, made->embedding).id;
    if (!g->requested_context && made->max_tokens > 0 && made->max_tokens < g->context) {
        g->context = made->max_tokens;
    }
}

fr_status graph_attach_pooler(graph *g, fr_error *error) {
    fr_pooling_target target;
    FR_TRY(make_target(g, &target, error));
    const node *head = graph_head(g);
    target.hidden.id = g->hidden || !head ? g->hidden : head->inputs[0];
    if (!target.hidden.id) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "the model cannot embed: its plugin marks no hidden states, and its logits "
                       "do not come from one product");
    }
    json_object *config = g->config;
    const char *config_name = g->config_name;
    char section[FR_MAX_NAME];
    memcpy(section, g->config_section, sizeof section);
    g->config_section[0] = '\0';
    g->sealed = false;
    g->attaching = true;

    g->pooling.made.struct_size = sizeof g->pooling.made;
    g->pooling.hook->build(&g->handle, &target, &g->pooling.made);
    finish(g);

    g->sealed = true;
    g->config = config;
    g->config_name = config_name;
    memcpy(g->config_section, section, sizeof section);
    json_object_put(g->pooling.documents);
    g->pooling.documents = NULL;
    return graph_status(g, error);
}
