/* RoPE settings from a Hugging Face config, in its old and new spellings. [build]; faults stick to
 * the graph. Frequencies are formed in float32 because the reference's are, and the difference
 * shows at long positions. */
#ifndef FERRULE_KIT_ROPE_H
#define FERRULE_KIT_ROPE_H

#include <ferrule/plugin.h>
#include <math.h>
#include <string.h>

#define FR_KIT_MAX_PAIRS 256
#define FR_KIT_TURN 6.283185307179586

typedef struct fr_kit_rope {
    fr_rope_desc desc;
    int64_t context; /* the longest sequence that these settings are for */
} fr_kit_rope;

/* Where the settings are, and what holds for those that are not there. */
typedef struct fr_kit_rope_source {
    /* A key such as "rope_parameters.full_attention", which may be absent. NULL is whichever of
     * rope_scaling and rope_parameters the config has. */
    const char *section;
    const char *type;
    double theta; /* 0 if the section must have it */
    double share; /* partial_rotary_factor */
    int64_t context;
} fr_kit_rope_source;

/* The work in progress of fr_kit_read_rope_from. */
typedef struct fr_kit_rope_reader {
    fr_graph *g;
    const char *section;
    char key[FR_MAX_NAME];
    int32_t pairs;
    double theta;
    double magnitude;
    int64_t context;
    float frequencies[FR_KIT_MAX_PAIRS];
} fr_kit_rope_reader;

static inline const char *fr_kit_rope_key(fr_kit_rope_reader *r, const char *name) {
    (void)snprintf(r->key, sizeof r->key, "%s.%s", r->section, name);
    return r->key;
}

/* A positive number from the section; required if the fallback is 0. */
static inline double fr_kit_rope_number(fr_kit_rope_reader *r, const char *name, double fallback) {
    const char *key = fr_kit_rope_key(r, name);
    double value =
        fallback != 0 ? fr_config_real_or(r->g, key, fallback) : fr_config_real(r->g, key);
    if (!(value > 0 && value < 1e30)) {
        fr_refuse(r->g, FR_BAD_FILE, "config.json: %s must be positive, not %g", key, value);
        return 1;
    }
    return value;
}

static inline double fr_kit_rope_trained_context(fr_kit_rope_reader *r) {
    const char *name = "original_max_position_embeddings";
    return fr_config_has(r->g, name) ? fr_config_size(r->g, name)
                                     : fr_kit_rope_number(r, name, (double)r->context);
}

static inline void fr_kit_rope_extend(fr_kit_rope_reader *r, double tokens) {
    r->context = (int64_t)fmin(fmax((double)r->context, tokens), INT32_MAX);
}

/* Moves pair j this share of the way from its own frequency to that divided by the factor. */
static inline void fr_kit_rope_slow(fr_kit_rope_reader *r, int32_t j, float factor, float share) {
    share = fminf(fmaxf(share, 0), 1);
    r->frequencies[j] = r->frequencies[j] / factor * share + r->frequencies[j] * (1 - share);
}

static inline void fr_kit_rope_linear(fr_kit_rope_reader *r) {
    double factor = fr_kit_rope_number(r, "factor", 0);
    for (int32_t j = 0; j < r->pairs; j++) {
        fr_kit_rope_slow(r, j, (float)factor, 1);
    }
    fr_kit_rope_extend(r, fr_kit_rope_trained_context(r) * factor);
}

static inline void fr_kit_rope_llama3(fr_kit_rope_reader *r) {
    float factor = (float)fr_kit_rope_number(r, "factor", 0);
    float low = (float)fr_kit_rope_number(r, "low_freq_factor", 0);
    float high = (float)fr_kit_rope_number(r, "high_freq_factor", 0);
    float trained = (float)fr_kit_rope_trained_context(r);
    for (int32_t j = 0; j < r->pairs; j++) {
        float turns = trained / ((float)FR_KIT_TURN / r->frequencies[j]);
        fr_kit_rope_slow(r, j, factor, 1 - (turns - low) / (high - low));
    }
}

static inline double fr_kit_yarn_gain(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static inline void fr_kit_rope_yarn(fr_kit_rope_reader *r) {
    double trained = fr_kit_rope_trained_context(r);
    double factor = fr_kit_rope_number(r, "factor", (double)r->context / trained);
    /* The ramp runs between the pairs that turn beta_fast and beta_slow times in that context. */
    double per_log = r->pairs / log(r->theta);
    double low = per_log * log(trained / (fr_kit_rope_number(r, "beta_fast", 32) * FR_KIT_TURN));
    double high = per_log * log(trained / (fr_kit_rope_number(r, "beta_slow", 1) * FR_KIT_TURN));
    if (fr_config_bool_or(r->g, fr_kit_rope_key(r, "truncate"), 1)) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, 2 * r->pairs - 1);
    for (int32_t j = 0; j < r->pairs; j++) {
        fr_kit_rope_slow(r, j, (float)factor,
                         (float)((j - low) / (high == low ? 1e-3 : high - low)));
    }
    double above = fr_config_real_or(r->g, fr_kit_rope_key(r, "mscale"), 0);
    double below = fr_config_real_or(r->g, fr_kit_rope_key(r, "mscale_all_dim"), 0);
    double gain = above != 0 && below != 0
                      ? fr_kit_yarn_gain(factor, above) / fr_kit_yarn_gain(factor, below)
                      : fr_kit_yarn_gain(factor, 1);
    r->magnitude = fr_kit_rope_number(r, "attention_factor", gain);
    fr_kit_rope_extend(r, trained * factor);
}

/* The reference changes to the long factors once a sequence outgrows the trained context, which
 * invalidates its cache. Here one set serves the whole model: the short one, with the context held
 * to the trained length, unless the host asks for more. */
static inline void fr_kit_rope_longrope(fr_kit_rope_reader *r) {
    double trained = fr_kit_rope_trained_context(r);
    double factor = fr_kit_rope_number(r, "factor", (double)r->context / trained);
    double gain = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(trained));
    r->magnitude = fr_kit_rope_number(r, "attention_factor", gain);
    const char *list = "long_factor";
    if (fr_requested_context(r->g) <= trained) {
        list = "short_factor";
        r->context = (int64_t)fmin((double)r->context, trained);
    }
    if (fr_config_length(r->g, fr_kit_rope_key(r, list)) != r->pairs) {
        fr_refuse(r->g, FR_BAD_FILE, "config.json: %s must hold %d numbers", r->key, r->pairs);
    }
    for (int32_t j = 0; j < r->pairs; j++) {
        char entry[32];
        (void)snprintf(entry, sizeof entry, "%s.%d", list, j);
        r->frequencies[j] /= (float)fr_kit_rope_number(r, entry, 0);
    }
}

static inline void fr_kit_rope_proportional(fr_kit_rope_reader *r, double share) {
    float factor = (float)fr_kit_rope_number(r, "factor", 1);
    int32_t turning = (int32_t)fmin(share * r->pairs, r->pairs);
    for (int32_t j = 0; j < r->pairs; j++) {
        r->frequencies[j] = j < turning ? r->frequencies[j] / factor : 0;
    }
}

/* GGUF keeps some types of scaling only as what they do to each frequency. */
static inline void fr_kit_rope_divide(fr_kit_rope_reader *r) {
    const char *list = "frequency_divisors";
    if (!fr_config_has(r->g, fr_kit_rope_key(r, list))) {
        return;
    }
    int32_t fits = fr_config_length(r->g, r->key) == r->pairs;
    for (int32_t j = 0; fits && j < r->pairs; j++) {
        char entry[32];
        (void)snprintf(entry, sizeof entry, "%s.%d", list, j);
        float divisor = (float)fr_config_real(r->g, fr_kit_rope_key(r, entry));
        fits = divisor > 0;
        r->frequencies[j] /= divisor;
    }
    if (!fits) {
        fr_refuse(r->g, FR_BAD_FILE, "config.json: %s must hold %d positive numbers",
                  fr_kit_rope_key(r, list), r->pairs);
    }
}

static inline void fr_kit_rope_apply_scaling(fr_kit_rope_reader *r, const char *type) {
    /* Early LongRoPE configs say "su" or "yarn". */
    if (strcmp(type, "longrope") == 0 || strcmp(type, "su") == 0 ||
        (strcmp(type, "yarn") == 0 && fr_config_has(r->g, fr_kit_rope_key(r, "long_factor")))) {
        fr_kit_rope_longrope(r);
    } else if (strcmp(type, "yarn") == 0) {
        fr_kit_rope_yarn(r);
    } else if (strcmp(type, "llama3") == 0) {
        fr_kit_rope_llama3(r);
    } else if (strcmp(type, "linear") == 0) {
        fr_kit_rope_linear(r);
    } else if (strcmp(type, "default") != 0 && strcmp(type, "dynamic") != 0) {
        /* Dynamic scaling changes nothing within the context, which it therefore does not extend.
         */
        fr_refuse(r->g, FR_UNSUPPORTED, "config.json: the RoPE type \"%s\" is not supported", type);
    }
}

static inline int32_t fr_kit_has_rope_scaling(fr_graph *g) {
    fr_config_kind kind = fr_config_kind_of(g, "rope_scaling");
    return kind == FR_CONFIG_MAP ? fr_config_length(g, "rope_scaling") > 0 : kind > FR_CONFIG_NULL;
}

static inline const char *fr_kit_rope_shared_section(fr_graph *g) {
    return fr_kit_has_rope_scaling(g) ? "rope_scaling" : "rope_parameters";
}

static inline void fr_kit_rope_check_section(fr_kit_rope_reader *r) {
    if ((fr_config_has(r->g, r->section) && fr_config_kind_of(r->g, r->section) != FR_CONFIG_MAP) ||
        fr_config_has(r->g, fr_kit_rope_key(r, "full_attention")) ||
        fr_config_has(r->g, fr_kit_rope_key(r, "sliding_attention"))) {
        fr_refuse(r->g, FR_BAD_FILE, "config.json: %s must be one object for all layers",
                  r->section);
    }
}

/* Handles the types default, linear, dynamic, llama3, yarn, longrope and proportional, and a
 * partial rotation. */
static inline fr_kit_rope fr_kit_read_rope_from(fr_graph *g, int32_t head_size,
                                                fr_kit_rope_source source) {
    fr_kit_rope rope;
    fr_kit_rope_reader r;
    memset(&rope, 0, sizeof rope);
    memset(&r, 0, sizeof r);
    r.g = g;
    r.section = source.section ? source.section : fr_kit_rope_shared_section(g);
    fr_kit_rope_check_section(&r);
    r.magnitude = 1;
    r.context = source.context;
    r.theta = fr_kit_rope_number(&r, "rope_theta", source.theta);
    const char *old_type = fr_config_string_or(g, fr_kit_rope_key(&r, "type"), source.type);
    const char *type = fr_config_string_or(g, fr_kit_rope_key(&r, "rope_type"), old_type);
    double share = fr_kit_rope_number(&r, "partial_rotary_factor", source.share);
    /* Proportional RoPE pairs the whole head, and leaves all but the first pairs still. */
    int32_t proportional = strcmp(type, "proportional") == 0;
    double paired = proportional && share <= 1 ? head_size : floor(head_size * share);
    if (paired < 2 || paired > head_size || paired > 2 * FR_KIT_MAX_PAIRS || fmod(paired, 2) != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "RoPE cannot turn %g elements of a head of %d", paired,
                  head_size);
        return rope;
    }
    r.pairs = (int32_t)paired / 2;
    for (int32_t j = 0; j < r.pairs; j++) {
        r.frequencies[j] = 1 / powf((float)r.theta, (float)j / (float)r.pairs);
    }
    if (proportional) {
        fr_kit_rope_proportional(&r, share);
    } else {
        fr_kit_rope_apply_scaling(&r, type);
    }
    fr_kit_rope_divide(&r);
    rope.desc.head_size = head_size;
    rope.desc.frequencies = fr_constant(g, r.frequencies, r.pairs);
    rope.desc.magnitude = (float)r.magnitude;
    rope.context = r.context;
    return rope;
}

/* For a model whose layers all turn alike. */
static inline fr_kit_rope fr_kit_read_rope(fr_graph *g, int32_t head_size) {
    fr_kit_rope_source source = {NULL, "default", fr_config_real_or(g, "rope_theta", 1e4),
                                 fr_config_real_or(g, "partial_rotary_factor", 1),
                                 fr_config_size(g, "max_position_embeddings")};
    return fr_kit_read_rope_from(g, head_size, source);
}

#endif
