/* An architecture that the runtime has never met, with its own GGUF names and tokenizer. Its logits
 * are the rows of a square table, or by a product with the identity its columns. */
#include <ferrule/kit/gguf.h>

static void build(fr_graph *g, const void *data) {
    (void)data;
    int32_t size = fr_config_size(g, "size");
    fr_value table = fr_matrix(g, "table.weight", size, size);
    fr_set_context(g, size);
    if (fr_config_bool_or(g, "multiplies", 0)) {
        fr_value unit = fr_embed(g, fr_matrix(g, "identity", size, size), FR_BY_TOKEN);
        fr_set_logits(g, fr_matmul(g, unit, table, (fr_value){0}));
    } else {
        fr_set_logits(g, fr_embed(g, table, FR_BY_TOKEN));
    }
}

static void complete(fr_graph *file, const fr_gguf_config *config) {
    fr_ignore(file, "notes.*");
    if (fr_config_has(file, "set")) {
        config->set_number(config, fr_config_string(file, "set"), 1);
    }
}

static void register_all(fr_registry *registry) {
    static const fr_gguf_key keys[] = {{"side.length", "size", FR_GGUF_REQUIRED_KEY},
                                       {"head", "head_dim"},
                                       {"eye", "multiplies", FR_GGUF_IF_PRESENT},
                                       {0}};
    static const fr_gguf_tensor tensors[] = {
        {"rows", "table"}, {"paired_rows", "table", FR_GGUF_INTERLEAVED}, {"eye", "identity"}, {0}};
    static const fr_gguf_tokenizer_hook tokenizer = {
        FR_SIZED(fr_gguf_tokenizer_hook), .model = "letters",
        .steps = "{\"normalizer\": {\"type\": \"Lowercase\"}, \"model\": {\"type\": \"BPE\"}}"};
    fr_add_architecture(registry, (fr_architecture){.model_type = "table", .build = build});
    fr_kit_add_gguf(registry, (fr_gguf_hook){.architecture = "lookup",
                                             .config = "{\"model_type\": \"table\"}",
                                             .keys = keys,
                                             .tensors = tensors,
                                             .complete = complete});
    fr_add_hook(registry, NULL, FR_GGUF_TOKENIZER_HOOK, &tokenizer, FR_OPTIONAL);
}

FR_PLUGIN("gguf_table", "1", register_all)
