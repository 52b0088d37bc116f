/* What a PEFT adapter_config.json means, as of PEFT 0.22. The caller parses the JSON: it gives
 * every top-level option to fr_kit_peft_check_option(), and then reads
 *
 *   r, lora_alpha                 FR_KIT_PEFT_DEFAULT each, if absent
 *   rank_pattern, alpha_pattern   the first key, in the file's order, that matches a module wins
 *   use_rslora                    for fr_kit_peft_scale()
 *   alora_invocation_tokens       if not empty, the adapter starts at their last occurrence
 *
 * PEFT saves a pair of matrices for exactly the modules that it targets, so the tensors say which
 * those are. The caller gives each to fr_kit_peft_check_targeted(), and refuses a tensor that it
 * has no place for. Messages name no file. */
#ifndef FERRULE_KIT_PEFT_H
#define FERRULE_KIT_PEFT_H

#include <ferrule/kit/error.h>
#include <ferrule/kit/pattern.h>
#include <ferrule/plugin/graph_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { FR_KIT_PEFT_DEFAULT = 8, FR_KIT_PEFT_MAX_RANK = 1 << 16 };

typedef struct fr_kit_peft_value {
    fr_config_kind kind;
    double number;    /* a number, a boolean as 0 or 1, or the length of a list or map */
    const char *text; /* of a string */
} fr_kit_peft_value;

/* `words` has a space before and after each. */
static inline int32_t fr_kit_peft_among(const char *word, const char *words) {
    size_t length = strlen(word);
    if (!length || strchr(word, ' ')) {
        return 0;
    }
    for (const char *at = strstr(words, word); at; at = strstr(at + 1, word)) {
        if (at[-1] == ' ' && at[length] == ' ') {
            return 1;
        }
    }
    return 0;
}

/* As Python takes it in a condition. */
static inline int32_t fr_kit_peft_is_set(fr_kit_peft_value value) {
    if (value.kind == FR_CONFIG_STRING) {
        return value.text[0] != 0;
    }
    return value.kind > FR_CONFIG_NULL && value.number != 0;
}

/* For r, and each value of rank_pattern. */
static inline int32_t fr_kit_peft_is_rank(fr_kit_peft_value value) {
    return value.kind == FR_CONFIG_NUMBER && value.number >= 1 &&
           value.number <= (double)FR_KIT_PEFT_MAX_RANK && value.number == (int32_t)value.number;
}

/* For lora_alpha, and each value of alpha_pattern. */
static inline int32_t fr_kit_peft_is_alpha(fr_kit_peft_value value) {
    return value.kind == FR_CONFIG_NUMBER && isfinite(value.number);
}

/* What an option that is read must be, or NULL if it is that. */
static inline const char *fr_kit_peft_misfit(const char *name, fr_kit_peft_value value) {
    int32_t null = value.kind <= FR_CONFIG_NULL;
    if (strcmp(name, "r") == 0) {
        return fr_kit_peft_is_rank(value) ? NULL : "a whole number from 1 to 65536";
    }
    if (strcmp(name, "lora_alpha") == 0) {
        return fr_kit_peft_is_alpha(value) ? NULL : "a number";
    }
    if (strcmp(name, "use_rslora") == 0) {
        return null || value.kind == FR_CONFIG_BOOL ? NULL : "true or false";
    }
    if (fr_kit_peft_among(name, " rank_pattern alpha_pattern ")) {
        return null || value.kind == FR_CONFIG_MAP ? NULL : "a map";
    }
    if (strcmp(name, "alora_invocation_tokens") == 0) {
        return null || value.kind == FR_CONFIG_LIST ? NULL : "a list of token ids";
    }
    if (fr_kit_peft_among(name, " peft_type task_type bias ")) {
        return null || value.kind == FR_CONFIG_STRING ? NULL : "a string";
    }
    return NULL;
}

/* Why an option that is set cannot be honoured, or NULL if it can. */
static inline const char *fr_kit_peft_objection(const char *name, fr_kit_peft_value value) {
    static const char read_or_harmless[] =
        " r lora_alpha use_rslora rank_pattern alpha_pattern alora_invocation_tokens"
        " target_modules exclude_modules layers_to_transform layers_pattern"
        " auto_mapping base_model_name_or_path revision peft_version inference_mode runtime_config"
        " lora_dropout fan_in_fan_out megatron_core qalora_group_size ensure_weight_tying"
        /* These act only through init_lora_weights. */
        " loftq_config eva_config corda_config astra_config lora_ga_config ";
    static const struct {
        const char *names;
        const char *allowed; /* strings */
        const char *why;
    } limited[] = {
        {" peft_type ", " LORA ", "only LORA adapters are"},
        {" task_type ", " CAUSAL_LM FEATURE_EXTRACTION ", "that task has a head of its own"},
        {" bias ", " none ", "the adapter replaces biases of the base model"},
        {" init_lora_weights ", " gaussian eva orthogonal mica nora ",
         "it may have changed the base weights; save the adapter as a plain LoRA, with PEFT's "
         "path_initial_model_for_weight_conversion"},
        {" use_dora ", "", "DoRA rescales the base weights"},
        {" lora_bias ", "", "the update has a bias"},
        {" modules_to_save trainable_token_indices ", "", "the adapter replaces base weights"},
        {" target_parameters ", "", "only linear modules can be adapted"},
        {" layer_replication ", "", "the adapter adds layers"},
        {" use_qalora use_bdlora arrow_config kasa_config monteclora_config velora_config"
         " megatron_config ",
         "", "it makes another kind of layer than plain LoRA"},
    };
    if (fr_kit_peft_among(name, read_or_harmless) ||
        (strcmp(name, "init_lora_weights") == 0 && value.kind == FR_CONFIG_BOOL)) {
        return NULL;
    }
    for (size_t i = 0; i < sizeof limited / sizeof limited[0]; i++) {
        if (fr_kit_peft_among(name, limited[i].names)) {
            int32_t allowed =
                value.kind == FR_CONFIG_STRING && fr_kit_peft_among(value.text, limited[i].allowed);
            return allowed ? NULL : limited[i].why;
        }
    }
    return "the option is unknown, and may change the result";
}

/* Shadow Residual's own options are unknown here: a caller that honours them skips them.
 * Errors: FR_BAD_FILE, FR_UNSUPPORTED. */
static inline fr_status fr_kit_peft_check_option(const char *name, fr_kit_peft_value value,
                                                 fr_error *error) {
    const char *expected = fr_kit_peft_misfit(name, value);
    if (expected) {
        return FR_FAIL(error, FR_BAD_FILE, "%s must be %s", name, expected);
    }
    /* PEFT fills an empty map of a variant's settings with the defaults. */
    int32_t empty_variant = value.kind == FR_CONFIG_MAP && strstr(name, "_config");
    const char *why =
        fr_kit_peft_is_set(value) || empty_variant ? fr_kit_peft_objection(name, value) : NULL;
    if (why && value.kind == FR_CONFIG_STRING) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%s = \"%s\" is not supported: %s", name, value.text,
                       why);
    }
    return why ? FR_FAIL(error, FR_UNSUPPORTED, "%s is not supported: %s", name, why) : FR_OK;
}

/* What B A x is multiplied by. */
static inline double fr_kit_peft_scale(double alpha, int32_t rank, int32_t use_rslora) {
    return alpha / (use_rslora ? sqrt((double)rank) : (double)rank);
}

/* Whether a key of rank_pattern or alpha_pattern applies to a module, such as
 * "model.layers.0.self_attn.q_proj". A key is a Python regular expression for the whole name, or
 * for all that follows one of its dots. Errors: FR_UNSUPPORTED. */
static inline fr_status fr_kit_peft_key_matches(const char *key, const char *module,
                                                int32_t *matches, fr_error *error) {
    size_t length = strlen(key);
    size_t whole = strlen(module);
    /* A config can have a plain key for each module, and those need no compiling. */
    if (strspn(key, FR_KIT_WORD ".") == length) {
        *matches = length == whole || (length < whole && module[whole - length - 1] == '.');
        for (size_t i = 0; *matches && i < length; i++) {
            *matches = key[i] == '.' || key[i] == module[whole - length + i];
        }
        return FR_OK;
    }
    fr_kit_pattern pattern;
    if (!fr_kit_read_pattern(&pattern, key)) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "the pattern \"%s\" is not supported: list the modules' names instead", key);
    }
    *matches = fr_kit_pattern_matches(&pattern, module, 1);
    return FR_OK;
}

enum { FR_KIT_PEFT_WHOLE = -1, FR_KIT_PEFT_MAX_MODULE = 512 };

/* The caller's parsed config. `read` gives an item of a top-level list, or with FR_KIT_PEFT_WHOLE
 * the option itself, which may be absent. */
typedef struct fr_kit_peft_config {
    fr_kit_peft_value (*read)(void *data, const char *option, int32_t index);
    void *data;
} fr_kit_peft_config;

/* How many values an option has, which may be one value or a list of them. */
static inline int32_t fr_kit_peft_count(fr_kit_peft_config config, const char *option) {
    fr_kit_peft_value whole = config.read(config.data, option, FR_KIT_PEFT_WHOLE);
    return whole.kind == FR_CONFIG_LIST ? (int32_t)whole.number : whole.kind > FR_CONFIG_NULL;
}

static inline fr_kit_peft_value fr_kit_peft_item(fr_kit_peft_config config, const char *option,
                                                 int32_t index) {
    fr_kit_peft_value whole = config.read(config.data, option, FR_KIT_PEFT_WHOLE);
    return whole.kind == FR_CONFIG_LIST ? config.read(config.data, option, index) : whole;
}

typedef enum fr_kit_peft_naming {
    FR_KIT_PEFT_UNNAMED,
    FR_KIT_PEFT_UNSURE, /* the option is absent, or its pattern is not supported */
    FR_KIT_PEFT_NAMED,
    FR_KIT_PEFT_NAMED_IN_FULL,
} fr_kit_peft_naming;

/* For target_modules and exclude_modules: a pattern for whole names, or a list of their ends. */
static inline fr_kit_peft_naming fr_kit_peft_names(fr_kit_peft_config config, const char *option,
                                                   const char *module) {
    fr_kit_peft_value value = config.read(config.data, option, FR_KIT_PEFT_WHOLE);
    if (value.kind == FR_CONFIG_STRING && strcasecmp(value.text, "all-linear") == 0) {
        return strcmp(module, "lm_head") == 0 ? FR_KIT_PEFT_UNNAMED : FR_KIT_PEFT_UNSURE;
    }
    if (value.kind == FR_CONFIG_STRING) {
        fr_kit_pattern pattern;
        if (!fr_kit_read_pattern(&pattern, value.text)) {
            return FR_KIT_PEFT_UNSURE;
        }
        return fr_kit_pattern_matches(&pattern, module, 0) ? FR_KIT_PEFT_NAMED
                                                           : FR_KIT_PEFT_UNNAMED;
    }
    if (value.kind != FR_CONFIG_LIST) {
        return FR_KIT_PEFT_UNSURE;
    }
    fr_kit_peft_naming naming = FR_KIT_PEFT_UNNAMED;
    for (int32_t i = 0; i < (int32_t)value.number && naming != FR_KIT_PEFT_NAMED_IN_FULL; i++) {
        fr_kit_peft_value item = config.read(config.data, option, i);
        for (const char *tail = module; tail && item.kind == FR_CONFIG_STRING;
             tail = strchr(tail, '.')) {
            tail += *tail == '.';
            if (strcmp(tail, item.text) == 0) {
                naming = tail == module ? FR_KIT_PEFT_NAMED_IN_FULL : FR_KIT_PEFT_NAMED;
            }
        }
    }
    return naming;
}

enum { FR_KIT_PEFT_NO_LAYER = -1, FR_KIT_PEFT_ANY_LAYER = -2 };

/* The first number in a module's name that follows the pattern, or two parts if that is empty. */
static inline long fr_kit_peft_layer_after(const char *pattern, const char *module) {
    for (const char *dot = strchr(module, '.'); dot; dot = strchr(dot + 1, '.')) {
        size_t digits = strspn(dot + 1, FR_KIT_DIGITS);
        if (!digits || dot[1 + digits] != '.') {
            continue;
        }
        char before[FR_KIT_PEFT_MAX_MODULE];
        (void)snprintf(before, sizeof before, "%.*s", (int)(dot - module), module);
        int32_t matches = strchr(before, '.') != NULL;
        if (*pattern && fr_kit_peft_key_matches(pattern, before, &matches, NULL) != FR_OK) {
            return FR_KIT_PEFT_ANY_LAYER;
        }
        if (matches) {
            return strtol(dot + 1, NULL, 10);
        }
    }
    return FR_KIT_PEFT_NO_LAYER;
}

static inline int32_t fr_kit_peft_in_layers(fr_kit_peft_config config, const char *module) {
    int32_t count = fr_kit_peft_count(config, "layers_to_transform");
    int32_t patterns = fr_kit_peft_count(config, "layers_pattern");
    long layer = patterns ? (long)FR_KIT_PEFT_NO_LAYER : fr_kit_peft_layer_after("", module);
    for (int32_t i = 0; i < patterns && layer == FR_KIT_PEFT_NO_LAYER; i++) {
        fr_kit_peft_value pattern = fr_kit_peft_item(config, "layers_pattern", i);
        layer =
            fr_kit_peft_layer_after(pattern.kind == FR_CONFIG_STRING ? pattern.text : "", module);
    }
    int32_t listed = count == 0 || layer == FR_KIT_PEFT_ANY_LAYER;
    for (int32_t i = 0; i < count && layer >= 0 && !listed; i++) {
        fr_kit_peft_value item = fr_kit_peft_item(config, "layers_to_transform", i);
        listed = item.kind == FR_CONFIG_NUMBER && item.number == (double)layer;
    }
    return listed;
}

/* For a module that has tensors, which PEFT would pass over if the config leaves it out. Under a
 * pattern that is not supported, the tensors are trusted. Errors: FR_BAD_FILE. */
static inline fr_status fr_kit_peft_check_targeted(fr_kit_peft_config config, const char *module,
                                                   fr_error *error) {
    fr_kit_peft_naming target = fr_kit_peft_names(config, "target_modules", module);
    const char *option = NULL;
    if (target == FR_KIT_PEFT_UNNAMED) {
        option = "target_modules";
    } else if (fr_kit_peft_names(config, "exclude_modules", module) >= FR_KIT_PEFT_NAMED) {
        option = "exclude_modules";
    } else if (target != FR_KIT_PEFT_NAMED_IN_FULL && !fr_kit_peft_in_layers(config, module)) {
        option = "layers_to_transform";
    }
    return option
               ? FR_FAIL(error, FR_BAD_FILE, "%s has tensors, but %s leaves it out", module, option)
               : FR_OK;
}

#endif
