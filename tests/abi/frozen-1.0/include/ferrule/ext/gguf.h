/* GGUF files. A plugin says how one of its families is spelled in GGUF, and the runtime turns such
 * a file back into the config and the weights that the plugin already reads.
 *
 * Register both hooks with a NULL model_type, as FR_OPTIONAL. Their strings and tables live as long
 * as the process, and each table ends with an entry of zeroes. kit/gguf.h has the common entries.
 */
#ifndef FERRULE_EXT_GGUF_H
#define FERRULE_EXT_GGUF_H

#include <ferrule/plugin/graph_api.h>

#define FR_GGUF_HOOK "gguf/1"
#define FR_GGUF_TOKENIZER_HOOK "gguf_tokenizer/1"

typedef int32_t fr_gguf_source;
enum {
    /* A key, without the architecture's name and its dot. Zero counts as absent. So does a zero in
     * a list by layer, whose other entries must agree. */
    FR_GGUF_KEY = 0,
    FR_GGUF_REQUIRED_KEY = 1,
    /* Tensors, by a shell pattern. The first two give nothing if none fits. */
    FR_GGUF_ROWS = 2,
    FR_GGUF_ELEMENTS = 3, /* of a vector, as a list; it is then not a weight */
    FR_GGUF_IF_PRESENT = 4,
    FR_GGUF_IF_ABSENT = 5,
};

/* One value of the config. Of two entries that give the same, the later wins. Never grows. */
typedef struct fr_gguf_key {
    const char *stored;
    const char *config_key; /* a dotted path; NULL for a key that cannot change the result */
    fr_gguf_source source;
    int32_t reserved;
} fr_gguf_key;

/* What the converter did to a tensor, which the runtime undoes. */
typedef int32_t fr_gguf_change;
enum {
    FR_GGUF_UNCHANGED = 0,
    /* The rows of the two halves of each head of the config's head_dim were interleaved. */
    FR_GGUF_INTERLEAVED = 1,
    /* The rest are for vectors of F32, which may be stored in any shape. */
    FR_GGUF_RESHAPED = 2,
    FR_GGUF_PLUS_ONE = 3,
    FR_GGUF_NEGATED_EXP = 4,
};

/* A "*" stands for a number, such as a layer's, in both names. An entry also serves those names
 * with ".weight" or ".bias" after them. The first that fits is used. Never grows. */
typedef struct fr_gguf_tensor {
    const char *stored;
    const char *name;
    fr_gguf_change change;
    int32_t reserved;
} fr_gguf_tensor;

/* The config that is being made. Lives for the call. A key is a dotted path, whose maps and lists
 * are made as needed; a list grows by one entry at a time. Faults stick to the graph. */
typedef struct fr_gguf_config fr_gguf_config;
struct fr_gguf_config {
    uint32_t struct_size;
    uint32_t reserved;
    void (*set_number)(const fr_gguf_config *config, const char *key, double value);
    void (*set_bool)(const fr_gguf_config *config, const char *key, int32_t value);
    void (*set_string)(const fr_gguf_config *config, const char *key, const char *value);
};

typedef struct fr_gguf_hook {
    uint32_t struct_size;
    uint32_t reserved;        /* zero */
    const char *architecture; /* general.architecture */
    const char *config;       /* JSON to start from: the model_type, and any defaults */
    const fr_gguf_key *keys;
    const fr_gguf_tensor *tensors;
    /* The texts of tokens that end a reply, besides those that the file names. May be NULL. */
    const char *const *end_tokens;
    /* [build] Optional: sets what the table of keys cannot. The graph is a new one that takes no
     * layers. Its config holds the file's keys, as FR_GGUF_KEY names them, and fr_has_weight and
     * fr_ignore take the file's own names. A key that is read neither here nor by the table is
     * reported to the host. */
    void (*complete)(fr_graph *file, const fr_gguf_config *config);
} fr_gguf_hook;

typedef int32_t fr_gguf_start;
enum {
    FR_GGUF_START_IF_SET = 0, /* by tokenizer.ggml.add_bos_token */
    FR_GGUF_START_BY_DEFAULT = 1,
    FR_GGUF_START_ALWAYS = 2,
};

/* A file only names the steps of its tokenizer. This says what a name means, for any architecture.
 * The first that fits the file is used. */
typedef struct fr_gguf_tokenizer_hook {
    uint32_t struct_size;
    fr_gguf_start start_token;
    const char *model;        /* tokenizer.ggml.model */
    const char *pre;          /* tokenizer.ggml.pre, or NULL for any */
    const char *architecture; /* NULL for any */
    /* The "normalizer", "pre_tokenizer", "decoder" and "model" of a tokenizer.json, without the
     * vocabulary and the merges. NULL is SentencePiece, which merges by the tokens' scores. */
    const char *steps;
    /* If not NULL, added tokens take in the spaces that follow them, except those listed here. */
    const char *const *keep_spaces;
} fr_gguf_tokenizer_hook;

#endif
