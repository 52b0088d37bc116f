/* The slots behind plugin/config.h. */
#include "graph/builder.h"

#include <inttypes.h>

json_object *graph_config(const graph *g) {
    return g->config_section[0] ? json_find(g->config, g->config_section) : g->config;
}

static json_object *lookup(fr_graph *handle, const char *key) {
    graph *g = graph_of(handle);
    if (key && g->unread_keys) {
        const char *path = g->config_section[0] ? g->config_section : key;
        char top[FR_MAX_NAME];
        json_object_object_del(g->unread_keys, path);
        (void)snprintf(top, sizeof top, "%.*s", (int)strcspn(path, "."), path);
        json_object_object_del(g->unread_keys, top);
    }
    return key ? json_find(graph_config(g), key) : NULL;
}

static void reject(fr_graph *handle, const char *key, const char *expected) {
    json_object *value = lookup(handle, key);
    graph *g = graph_of(handle);
    const char *dot = g->config_section[0] ? "." : "";
    if (value) {
        builder_fail(g, FR_BAD_FILE, "%s: %s%s%s must be %s, not %.200s", g->config_name,
                     g->config_section, dot, key, expected, json_text(value));
    } else {
        builder_fail(g, FR_BAD_FILE, "%s has no %s%s%s", g->config_name, g->config_section, dot,
                     key ? key : "(null)");
    }
}

static json_object *typed(fr_graph *handle, const char *key, json_type type, const char *expected) {
    json_object *value = lookup(handle, key);
    if (!json_object_is_type(value, type)) {
        reject(handle, key, expected);
        return NULL;
    }
    return value;
}

static bool is_explicit_null(fr_graph *handle, const char *key) {
    json_object *parent = graph_config(graph_of(handle));
    const char *last_dot = strrchr(key, '.');
    if (last_dot) {
        char parent_key[FR_MAX_NAME];
        (void)snprintf(parent_key, sizeof parent_key, "%.*s", (int)(last_dot - key), key);
        parent = json_find(parent, parent_key);
    }
    return json_object_object_get_ex(parent, last_dot ? last_dot + 1 : key, NULL);
}

static fr_config_kind config_kind(fr_graph *handle, const char *key) {
    json_object *value = lookup(handle, key);
    double number;
    if (json_as_real(value, &number)) {
        return FR_CONFIG_NUMBER;
    }
    switch (json_object_get_type(value)) {
    case json_type_boolean:
        return FR_CONFIG_BOOL;
    case json_type_string:
        return FR_CONFIG_STRING;
    case json_type_array:
        return FR_CONFIG_LIST;
    case json_type_object:
        return FR_CONFIG_MAP;
    default:
        return key && is_explicit_null(handle, key) ? FR_CONFIG_NULL : FR_CONFIG_ABSENT;
    }
}

static int32_t config_length(fr_graph *handle, const char *key) {
    if (json_object_is_type(lookup(handle, key), json_type_object)) {
        return json_object_object_length(lookup(handle, key));
    }
    json_object *list = typed(handle, key, json_type_array, "a list");
    return list ? (int32_t)json_object_array_length(list) : 0;
}

static const char *config_key(fr_graph *handle, const char *key, int32_t index) {
    json_object *map =
        key ? typed(handle, key, json_type_object, "an object") : graph_config(graph_of(handle));
    if (!json_object_is_type(map, json_type_object)) {
        return NULL;
    }
    graph *g = graph_of(handle);
    if (g->key_cursor.map != map || index < g->key_cursor.index) {
        json_object_get(map);
        json_object_put(g->key_cursor.map);
        g->key_cursor.map = map;
        g->key_cursor.entry = json_object_get_object(map)->head;
        g->key_cursor.index = 0;
    }
    for (; g->key_cursor.entry && g->key_cursor.index < index; g->key_cursor.index++) {
        g->key_cursor.entry = g->key_cursor.entry->next;
    }
    return g->key_cursor.entry && index >= 0 ? lh_entry_k(g->key_cursor.entry) : NULL;
}

static int32_t config_bool(fr_graph *handle, const char *key) {
    return json_object_get_boolean(typed(handle, key, json_type_boolean, "true or false"));
}

static int64_t config_integer(fr_graph *handle, const char *key, int64_t least, int64_t most) {
    int64_t value;
    if (json_as_integer(lookup(handle, key), &value) && value >= least && value <= most) {
        return value;
    }
    char expected[80];
    (void)snprintf(expected, sizeof expected, "an integer from %" PRId64 " to %" PRId64, least,
                   most);
    reject(handle, key, expected);
    return least;
}

static double config_real(fr_graph *handle, const char *key) {
    double value;
    if (json_as_real(lookup(handle, key), &value)) {
        return value;
    }
    reject(handle, key, "a number");
    return 1;
}

static const char *config_string(fr_graph *handle, const char *key) {
    json_object *value = typed(handle, key, json_type_string, "a string");
    return value ? json_object_get_string(value) : "";
}

static void config_section(fr_graph *handle, const char *key) {
    graph *g = graph_of(handle);
    g->config_section[0] = '\0';
    if (key && strlen(key) >= sizeof g->config_section) {
        builder_fail(g, FR_PLUGIN_ERROR, "a section's key is longer than %d bytes",
                     FR_MAX_NAME - 1);
    } else if (key && typed(handle, key, json_type_object, "an object")) {
        memcpy(g->config_section, key, strlen(key) + 1);
    }
}

void add_config_slots(fr_graph_api *api) {
    api->config_section = config_section;
    api->config_kind = config_kind;
    api->config_length = config_length;
    api->config_key = config_key;
    api->config_bool = config_bool;
    api->config_integer = config_integer;
    api->config_real = config_real;
    api->config_string = config_string;
}
