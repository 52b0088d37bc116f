/* Reading the model's config. Every call here is [build].
 *
 * A key is a dotted path of names and list indices, such as "rope_scaling.long_factor.3". A value
 * that is missing, of the wrong type or out of range is a fault that sticks to the graph, and the
 * call then returns something harmless. The _or forms give the fallback for an absent or null key.
 */
#ifndef FERRULE_PLUGIN_CONFIG_H
#define FERRULE_PLUGIN_CONFIG_H

#include <ferrule/plugin/graph_api.h>

/* From here on, and in the hooks, keys are looked up in this map of the config, such as
 * "text_config"; NULL goes back to the whole. The section in force when the build ends also adds to
 * the model's end tokens, and gives its dtype if the top level has none. */
static inline void fr_config_section(fr_graph *g, const char *key) {
    g->api->config_section(g, key);
}

static inline fr_config_kind fr_config_kind_of(fr_graph *g, const char *key) {
    return g->api->config_kind(g, key);
}

/* Present and not null. */
static inline int32_t fr_config_has(fr_graph *g, const char *key) {
    return fr_config_kind_of(g, key) > FR_CONFIG_NULL;
}

/* The length of a list, or the number of keys in a map. */
static inline int32_t fr_config_length(fr_graph *g, const char *key) {
    return g->api->config_length(g, key);
}

/* The keys of a map by index, and NULL after the last. With a NULL key, those of the config itself.
 * They live as long as the graph handle. A path's last name, also before an index, may have dots of
 * its own. */
static inline const char *fr_config_key(fr_graph *g, const char *key, int32_t index) {
    return g->api->config_key(g, key, index);
}

static inline int32_t fr_config_bool(fr_graph *g, const char *key) {
    return g->api->config_bool(g, key);
}

static inline int32_t fr_config_bool_or(fr_graph *g, const char *key, int32_t fallback) {
    return fr_config_has(g, key) ? fr_config_bool(g, key) : fallback;
}

/* An integer in [least, most]; `least` after a fault. */
static inline int64_t fr_config_integer(fr_graph *g, const char *key, int64_t least, int64_t most) {
    return g->api->config_integer(g, key, least, most);
}

static inline int32_t fr_config_integer_or(fr_graph *g, const char *key, int32_t least,
                                           int32_t most, int32_t fallback) {
    return fr_config_has(g, key) ? (int32_t)fr_config_integer(g, key, least, most) : fallback;
}

/* A positive int32_t, which is safe to divide by. Multiply two of them as int64_t. */
static inline int32_t fr_config_size(fr_graph *g, const char *key) {
    return (int32_t)fr_config_integer(g, key, 1, INT32_MAX);
}

static inline int32_t fr_config_size_or(fr_graph *g, const char *key, int32_t fallback) {
    return fr_config_has(g, key) ? fr_config_size(g, key) : fallback;
}

/* 1 after a fault. */
static inline double fr_config_real(fr_graph *g, const char *key) {
    return g->api->config_real(g, key);
}

static inline double fr_config_real_or(fr_graph *g, const char *key, double fallback) {
    return fr_config_has(g, key) ? fr_config_real(g, key) : fallback;
}

/* Lives as long as the graph handle; empty after a fault. */
static inline const char *fr_config_string(fr_graph *g, const char *key) {
    return g->api->config_string(g, key);
}

static inline const char *fr_config_string_or(fr_graph *g, const char *key, const char *fallback) {
    return fr_config_has(g, key) ? fr_config_string(g, key) : fallback;
}

#endif
