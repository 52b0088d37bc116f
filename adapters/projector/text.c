/* What happens to a text before the model: its prompt, its case and its length. */
#include "pipeline.h"

/* Old releases named the file after the model's family. */
static const char *const settings_files[] = {
    "sentence_bert_config.json",       "sentence_roberta_config.json",
    "sentence_distilbert_config.json", "sentence_camembert_config.json",
    "sentence_albert_config.json",     "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
};

/* Each would change the ids or the model, through code that only Python has. */
static const char *const unsupported_maps[] = {
    "processing_kwargs", "model_args",      "model_kwargs", "tokenizer_args",
    "processor_kwargs",  "query_expansion", "config_args",  "config_kwargs",
};

static void require_text(fr_graph *g, const char *file, const char *key, const char *wanted) {
    const char *given = fr_config_string_or(g, key, wanted);
    if (strcmp(given, wanted) != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "%s: %s is \"%s\", and only \"%s\" is supported", file, key,
                  given, wanted);
    }
}

static void check_plain_use(fr_graph *g, const char *file) {
    require_text(g, file, "transformer_task", "feature-extraction");
    require_text(g, file, "module_output_name", "token_embeddings");
    require_text(g, file, "modality_config.text.method", "forward");
    require_text(g, file, "modality_config.text.method_output_name", "last_hidden_state");
    if (fr_config_has(g, "modality_config.message")) {
        fr_refuse(
            g, FR_UNSUPPORTED,
            "%s: modality_config sends text through the chat template, which is not supported",
            file);
    }
    for (size_t i = 0; i < COUNT_OF(unsupported_maps); i++) {
        if (fr_config_has(g, unsupported_maps[i]) && fr_config_length(g, unsupported_maps[i]) > 0) {
            fr_refuse(g, FR_UNSUPPORTED, "%s: %s is not supported", file, unsupported_maps[i]);
        }
    }
}

/* For BERT's kind of tokenizer, transformers takes these from tokenizer_config.json, whatever
 * tokenizer.json says. Where the two disagree, Ferrule would give other ids. */
static void check_normalizer(const pipeline *p) {
    static const char *const classes[] = {"BertTokenizer", "DistilBertTokenizer", "MPNetTokenizer"};
    static const char *const keys[][2] = {
        {"do_lower_case", "normalizer.lowercase"},
        {"strip_accents", "normalizer.strip_accents"},
        {"tokenize_chinese_chars", "normalizer.handle_chinese_chars"},
    };
    fr_graph *g = p->g;
    const char *class_name = fr_config_string_or(g, "tokenizer_class", NULL);
    bool is_bert = false;
    for (size_t i = 0; class_name && i < COUNT_OF(classes); i++) {
        is_bert |= strncmp(class_name, classes[i], strlen(classes[i])) == 0;
    }
    int32_t wanted[COUNT_OF(keys)];
    for (size_t i = 0; is_bert && i < COUNT_OF(keys); i++) {
        wanted[i] = fr_config_bool_or(g, keys[i][0], -1);
    }
    if (!is_bert || !read_module_file(p, "tokenizer.json") ||
        strcmp(fr_config_string_or(g, "normalizer.type", ""), "BertNormalizer") != 0) {
        return;
    }
    bool lowercases = fr_config_bool_or(g, keys[0][1], true); /* which null accents follow */
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (wanted[i] >= 0 && wanted[i] != fr_config_bool_or(g, keys[i][1], lowercases)) {
            fr_refuse(g, FR_BAD_FILE,
                      "tokenizer_config.json's %s disagrees with tokenizer.json's %s; load and "
                      "save the tokenizer with transformers",
                      keys[i][0], keys[i][1]);
        }
    }
}

void read_text_settings(const pipeline *p) {
    fr_graph *g = p->g;
    read_module_file(p, "tokenizer_config.json");
    double limit = fr_config_real_or(g, "model_max_length", 0); /* 1e30 stands for none */
    p->pooler->max_tokens = limit >= 1 && limit <= INT32_MAX ? (int32_t)limit : 0;
    const char *side = fr_config_string_or(g, "truncation_side", NULL);
    p->pooler->cuts_start = side ? strcmp(side, "left") == 0 : -1;
    if (fr_config_bool_or(g, "split_special_tokens", false)) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "tokenizer_config.json: split_special_tokens is not supported");
    }
    check_normalizer(p);
    for (size_t i = 0; i < COUNT_OF(settings_files); i++) {
        if (read_module_file(p, settings_files[i])) {
            p->pooler->max_tokens = fr_config_size_or(g, "max_seq_length", p->pooler->max_tokens);
            p->pooler->lowercases = fr_config_bool_or(g, "do_lower_case", false);
            check_plain_use(g, settings_files[i]);
            return;
        }
    }
}

void read_prompts(const pipeline *p) {
    fr_graph *g = p->g;
    const char *chosen = fr_config_string_or(g, "default_prompt_name", NULL);
    bool has_chosen = false;
    /* The library gives every model these two, empty unless the file has them. */
    static const char *const usual[] = {"query", "document"};
    int32_t listed = fr_config_has(g, "prompts") ? fr_config_length(g, "prompts") : 0;
    for (int32_t i = -(int32_t)COUNT_OF(usual); i < listed && fr_ok(g); i++) {
        const char *name =
            i < 0 ? usual[i + (int32_t)COUNT_OF(usual)] : fr_config_key(g, "prompts", i);
        char key[2 * FR_MAX_NAME];
        if (!name || snprintf(key, sizeof key, "prompts.%s", name) >= (int)sizeof key) {
            fr_refuse(g, FR_BAD_FILE,
                      "config_sentence_transformers.json: a prompt's name is too long");
            return;
        }
        bool is_default = chosen && strcmp(name, chosen) == 0;
        has_chosen |= is_default;
        p->target->add_prompt(g, name, fr_config_string_or(g, key, ""), is_default);
    }
    if (chosen && !has_chosen) {
        fr_refuse(g, FR_BAD_FILE,
                  "config_sentence_transformers.json: default_prompt_name is \"%s\", which is not "
                  "among the prompts",
                  chosen);
    }
}
