/* Runs the modules that a sentence-transformers folder lists after its model. */
#include "pipeline.h"

#define MODULES "modules.json"
#define SETTINGS "config_sentence_transformers.json"

enum { MAX_MODULES = 64 };

typedef struct module {
    const char *type; /* NULL after the last */
    const char *folder;
} module;

static const struct {
    const char *class_name;
    void (*add)(pipeline *p); /* NULL for one that does nothing outside training */
} stages[] = {
    {"Pooling", add_pooling},     {"Dense", add_dense}, {"LayerNorm", add_layer_norm},
    {"Normalize", add_normalize}, {"Dropout", NULL},
};

bool read_module_file(const pipeline *p, const char *name) {
    char path[2 * FR_MAX_NAME];
    if (snprintf(path, sizeof path, "%s%s%s", p->folder, *p->folder ? "/" : "", name) >=
        (int)sizeof path) {
        fr_refuse(p->g, FR_BAD_FILE, MODULES ": the path %.200s... is too long", p->folder);
    }
    return p->target->read_config(p->g, path);
}

void note_stage(const pipeline *p, const char *pattern, ...) {
    char stage[128];
    FR_FORMAT_ARGUMENTS(stage, pattern);
    char *summary = p->pooler->summary;
    size_t used = strlen(summary);
    (void)snprintf(summary + used, sizeof p->pooler->summary - used, "%s%s", used ? ", " : "",
                   stage);
}

static module read_module(fr_graph *g, const fr_pooling_target *target, int32_t index) {
    char key[32];
    target->read_config(g, MODULES);
    (void)snprintf(key, sizeof key, "%d", index);
    if (!fr_ok(g) || fr_config_kind_of(g, key) == FR_CONFIG_ABSENT) {
        /* A null reads as absent too, and must not hide the modules after it. */
        for (int32_t later = index + 1; later <= MAX_MODULES; later++) {
            (void)snprintf(key, sizeof key, "%d", later);
            if (fr_config_has(g, key)) {
                fr_refuse(g, FR_BAD_FILE, MODULES ": module %d is null", index);
            }
        }
        return (module){NULL, ""};
    }
    (void)snprintf(key, sizeof key, "%d.type", index);
    const char *type = fr_config_string(g, key);
    (void)snprintf(key, sizeof key, "%d.path", index);
    return (module){type, fr_config_string(g, key)};
}

/* The classes have moved between the library's packages, and kept their names. */
static bool is_class(module which, const char *class_name) {
    static const char library[] = "sentence_transformers.";
    return strncmp(which.type, library, strlen(library)) == 0 &&
           strcmp(strrchr(which.type, '.') + 1, class_name) == 0;
}

static const char *locate(fr_graph *g, const fr_pooling_target *target) {
    target->read_config(g, SETTINGS);
    const char *kind = fr_config_string_or(g, "model_type", "SentenceTransformer");
    if (strcmp(kind, "SentenceTransformer") != 0) {
        fr_refuse(g, FR_UNSUPPORTED, SETTINGS ": the model_type %s is not supported", kind);
    }
    module first = read_module(g, target, 0);
    if (!first.type) {
        fr_refuse(g, FR_BAD_FILE, MODULES " must be a list of modules");
    } else if (read_module(g, target, MAX_MODULES).type) {
        fr_refuse(g, FR_UNSUPPORTED, MODULES " lists more than %d modules", MAX_MODULES);
    } else if (!is_class(first, "Transformer")) {
        fr_refuse(g, FR_UNSUPPORTED, MODULES ": the first module is %s, but must be a Transformer",
                  first.type);
    }
    return first.folder;
}

static void add_module(pipeline *p, module next, int32_t index) {
    size_t i = 0;
    while (i < COUNT_OF(stages) && !is_class(next, stages[i].class_name)) {
        i++;
    }
    if (i == COUNT_OF(stages)) {
        fr_refuse(p->g, FR_UNSUPPORTED,
                  MODULES ": the module %s is not supported; Pooling, Dense, LayerNorm, Normalize "
                          "and Dropout are",
                  next.type);
    } else if (stages[i].add) {
        p->folder = next.folder;
        fr_enter(p->g, "%d_%s", index, stages[i].class_name);
        stages[i].add(p);
        fr_leave(p->g);
    }
}

/* For a folder with no list of modules, as the library does. */
static bool is_causal_model(fr_graph *g) {
    static const char ending[] = "ForCausalLM";
    const char *name = fr_config_string_or(g, "architectures.0", "");
    size_t size = strlen(name);
    return size >= strlen(ending) && strcmp(name + size - strlen(ending), ending) == 0 &&
           fr_config_bool_or(g, "is_causal", true);
}

static void shorten(const pipeline *p) {
    int32_t width = fr_width(p->g, p->pooler->embedding);
    int32_t kept = fr_config_size_or(p->g, "truncate_dim", width);
    if (kept < width) {
        p->pooler->embedding = fr_slice(p->g, p->pooler->embedding, 0, kept);
        note_stage(p, "the first %d", kept);
    }
}

static void build(fr_graph *g, const fr_pooling_target *target, fr_pooler *pooler) {
    bool pools_last = is_causal_model(g);
    module next = read_module(g, target, 0);
    pipeline p = {g, target, pooler, target->hidden, next.folder};
    if (read_module_file(&p, "adapter_config.json")) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "the folder has a PEFT adapter (adapter_config.json), which an embedding model "
                  "cannot apply; merge it into the weights and remove it");
    }
    read_text_settings(&p);
    if (!next.type) {
        pooler->embedding = target->pool(g, pools_last ? FR_POOL_LAST : FR_POOL_MEAN, p.tokens);
        note_stage(&p, "%s pooling", pools_last ? "lasttoken" : "mean");
        fr_warn(g, "there is no " MODULES ", so the vectors come from %s and are not normalised",
                pooler->summary);
    }
    for (int32_t i = 1; (next = read_module(g, target, i)).type; i++) {
        add_module(&p, next, i);
    }
    if (!pooler->embedding.id) {
        fr_refuse(g, FR_BAD_FILE, MODULES " has no Pooling module");
    }
    target->read_config(g, SETTINGS);
    read_prompts(&p);
    shorten(&p);
}

static void register_all(fr_registry *registry) {
    static const fr_pooling_hook hook = {FR_SIZED(fr_pooling_hook), .name = "sentence-transformers",
                                         .marker_file = MODULES, .locate = locate, .build = build};
    fr_add_hook(registry, NULL, FR_POOLING_HOOK, &hook, FR_REQUIRED);
}

FR_PLUGIN("projector", FERRULE_VERSION, register_all)
