/* The text models of Gemma 2, 3 and 4: the checkpoint classes, the embeddings and the head. */
#include "gguf.h"
#include "layer.h"

#include <ferrule/ext/taps.h>
#include <math.h>

static const family gemma2 = {2, .vocabulary = 256000, .layers = 26, .context = 8192,
                              .window = 4096};
static const family gemma3 = {3, .vocabulary = 262208, .layers = 26, .context = 131072,
                              .window = 4096};
static const family gemma4 = {
    4, .vocabulary = 262144, .layers = 30, .context = 131072, .window = 512, .has_extras = true};
static const family unified = {4, .vocabulary = 262144, .layers = 30, .context = 262144,
                               .window = 1024};

typedef enum packaging {
    TEXT_ONLY,
    WITH_TOWERS, /* the text model is in text_config, beside those for images and audio */
    HEADLESS,
} packaging;

typedef struct checkpoint_class {
    const char *model_type;
    const char *class_name;
    const family *family;
    packaging packaging;
} checkpoint_class;

static const checkpoint_class classes[] = {
    {"gemma2", "Gemma2ForCausalLM", &gemma2, TEXT_ONLY},
    {"gemma3_text", "Gemma3ForCausalLM", &gemma3, TEXT_ONLY},
    {"gemma3_text", "Gemma3TextModel", &gemma3, HEADLESS},
    {"gemma3", "Gemma3ForConditionalGeneration", &gemma3, WITH_TOWERS},
    {"gemma4_text", "Gemma4ForCausalLM", &gemma4, TEXT_ONLY},
    {"gemma4", "Gemma4ForConditionalGeneration", &gemma4, WITH_TOWERS},
    {"gemma4_unified_text", "Gemma4UnifiedForCausalLM", &unified, TEXT_ONLY},
    {"gemma4_unified", "Gemma4UnifiedForConditionalGeneration", &unified, WITH_TOWERS},
};

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static void enter_text_config(fr_graph *g) {
    if (fr_config_has(g, "text_config")) {
        fr_config_section(g, "text_config");
    }
}

/* Negative if the config switches the token off. */
static int32_t token_id(fr_graph *g, const char *key, int32_t when_absent) {
    if (fr_config_kind_of(g, key) == FR_CONFIG_ABSENT) {
        return when_absent;
    }
    return fr_config_integer_or(g, key, -1, INT32_MAX, -1);
}

/* With no image or sound to put there, Gemma 4 embeds the pad token, and Gemma 3 the placeholder.
 */
static void refuse_placeholders(fr_graph *g, const settings *s) {
    static const struct {
        const char *key;
        int32_t generation;
        int32_t default_id;
        const char *reason;
    } placeholders[] = {
        {"image_token_index", 3, 262144, "it stands for an image, and only text is supported"},
        {"image_token_id", 3, -1, "it stands for an image, and only text is supported"},
        {"image_token_id", 4, 258880, "it stands for an image, and only text is supported"},
        {"audio_token_id", 4, 258881, "it stands for audio, and only text is supported"},
        {"video_token_id", 4, 258884, "it stands for video, and only text is supported"},
    };
    int32_t pad = s->family->generation == 4 ? token_id(g, "pad_token_id", 0) : -1;
    fr_config_section(g, NULL);
    for (size_t i = 0; i < COUNT_OF(placeholders); i++) {
        if (placeholders[i].generation != s->family->generation) {
            continue;
        }
        int32_t id = token_id(g, placeholders[i].key, placeholders[i].default_id);
        if (id >= 0 && id < s->vocabulary) {
            fr_refuse_token(g, id, pad >= 0 ? pad : id, placeholders[i].reason);
        }
    }
    enter_text_config(g);
}

/* The graph's names are those of a ForCausalLM checkpoint, whatever the class. */
static void name_weights(fr_graph *g, packaging how) {
    static const char *const towers[] = {"vision_tower", "multi_modal_projector",
                                         "audio_tower",  "embed_vision",
                                         "embed_audio",  "vision_embedder"};
    fr_stored_prefix(g, "model.", "model.language_model.");
    fr_stored_prefix(g, "", "language_model.");
    fr_optional_prefix(g, "model.");
    fr_ignore(g, "*.rotary_emb.inv_freq");
    for (size_t i = 0; how == WITH_TOWERS && i < COUNT_OF(towers); i++) {
        char pattern[FR_MAX_NAME];
        (void)snprintf(pattern, sizeof pattern, "model.%s.*", towers[i]);
        fr_ignore(g, pattern);
    }
}

/* The embeddings of all layers, end to end, from their two sources. */
typedef struct per_layer_sources {
    fr_value looked_up;
    fr_value projected;
} per_layer_sources;

static per_layer_sources read_per_layer_sources(fr_graph *g, const settings *s, fr_value embedded) {
    int64_t width = (int64_t)s->layers * s->per_layer_width;
    int32_t tokens = fr_config_size_or(g, "vocab_size_per_layer_input", 262144);
    fr_enter(g, "model.embed_tokens_per_layer");
    fr_value looked_up = fr_embed(g, fr_matrix(g, "weight", tokens, width), FR_BY_TOKEN);
    fr_leave(g);
    return (per_layer_sources){
        looked_up, fr_linear(g, embedded, "model.per_layer_model_projection", width, false)};
}

/* The embeddings of the layers from `first` to before `end`. */
static fr_value per_layer_embeddings(fr_graph *g, const settings *s, per_layer_sources sources,
                                     int64_t first, int64_t end) {
    int32_t size = s->per_layer_width;
    fr_enter(g, "model.per_layer_model_projection");
    fr_value projected = fr_slice(g, sources.projected, first * size, (end - first) * size);
    projected = fr_scale(g, projected, 1 / sqrtf((float)s->hidden));
    fr_leave(g);
    projected = gemma_norm(g, s, projected, "model.per_layer_projection_norm", size);
    fr_enter(g, "model.embed_tokens_per_layer");
    fr_value looked_up = fr_slice(g, sources.looked_up, first * size, (end - first) * size);
    looked_up = fr_rounded_scale(g, looked_up, sqrtf((float)size));
    fr_value both = fr_scale(g, fr_add(g, projected, looked_up), sqrtf(0.5F));
    fr_leave(g);
    return both;
}

static void name_layer_input(fr_graph *g, fr_value x, int32_t layer) {
    fr_enter(g, "model.layers.%d", layer);
    fr_name(g, x, "input");
    fr_leave(g);
}

static fr_value decoder(fr_graph *g, const settings *s, fr_value x) {
    per_layer_sources sources = {0};
    if (s->per_layer_width) {
        sources = read_per_layer_sources(g, s, x);
    }
    /* The layers that share caches get their embeddings apart, to be made on as few rows. */
    const int32_t bounds[] = {0, s->caching_layers, s->layers};
    layer_history history = {0};
    for (size_t part = 0; part < 2 && bounds[part] < s->layers; part++) {
        int32_t first = bounds[part];
        fr_value embeddings = {0};
        if (s->per_layer_width) {
            embeddings = per_layer_embeddings(g, s, sources, first, bounds[part + 1]);
        }
        for (int32_t i = first; i < bounds[part + 1] && fr_ok(g); i++) {
            fr_value own = {0};
            if (embeddings.id) {
                own = fr_slice(g, embeddings, (int64_t)(i - first) * s->per_layer_width,
                               s->per_layer_width);
            }
            name_layer_input(g, x, i);
            fr_enter(g, "model.layers.%d", i);
            x = gemma_layer(g, s, i, x, own, &history);
            fr_leave(g);
        }
    }
    name_layer_input(g, x, s->layers);
    return gemma_norm(g, s, fr_name(g, x, "model.norm.input"), "model.norm", s->hidden);
}

static void build(fr_graph *g, const void *data) {
    const checkpoint_class *kind = data;
    bool ties_head = fr_config_bool_or(g, "tie_word_embeddings", true);
    name_weights(g, kind->packaging);
    if (kind->packaging == WITH_TOWERS) {
        enter_text_config(g);
    }
    settings s = read_settings(g, kind->family);
    fr_set_context(g, s.context);
    if (kind->packaging == WITH_TOWERS) {
        refuse_placeholders(g, &s);
    }
    bool embeds = kind->packaging == HEADLESS || fr_wants_embeddings(g);
    if (embeds && kind->family == &gemma3) {
        allow_bidirectional(g, &s);
    }
    if (!s.bidirectional && is_bidirectional(g)) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "config.json: use_bidirectional_attention or is_causal asks for text to attend "
                  "both ways, which only a Gemma 3 that embeds can, by the first of those keys");
    }

    fr_enter(g, "model.embed_tokens");
    fr_value table = fr_matrix(g, "weight", s.vocabulary, s.hidden);
    fr_value x = fr_rounded_scale(g, fr_embed(g, table, FR_BY_TOKEN), sqrtf((float)s.hidden));
    fr_leave(g);
    x = decoder(g, &s, x);
    if (embeds) {
        fr_ignore(g, "lm_head.weight");
        fr_set_hidden(g, x, s.vocabulary);
        return;
    }

    fr_enter(g, "lm_head");
    if (!ties_head || !fr_tie(g, table, "weight")) {
        table = fr_matrix(g, "weight", s.vocabulary, s.hidden);
    }
    fr_value logits = fr_matmul(g, x, table, (fr_value){0});
    /* The reference's Gemma3ForConditionalGeneration alone does not read the cap. */
    bool reads_cap = kind->family != &gemma3 || kind->packaging != WITH_TOWERS;
    float cap = reads_cap ? read_logit_cap(g, &s) : 0;
    fr_set_logits(g, cap > 0 ? fr_unary(g, FR_SOFT_CAP, logits, cap) : logits);
    fr_leave(g);
}

static fr_value layer_input(fr_graph *g, int32_t layer) {
    return fr_find(g, "model.layers.%d.input", layer);
}

static void register_all(fr_registry *registry) {
    for (size_t i = 0; i < COUNT_OF(classes); i++) {
        fr_add_architecture(registry, (fr_architecture){.model_type = classes[i].model_type,
                                                        .class_name = classes[i].class_name,
                                                        .build = build,
                                                        .data = &classes[i]});
    }
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), .layer_input = layer_input};
    fr_add_hook(registry, NULL, FR_TAPS_HOOK, &taps, FR_OPTIONAL);
    gguf_register(registry);
}

FR_PLUGIN("gemma", FERRULE_VERSION, register_all)
