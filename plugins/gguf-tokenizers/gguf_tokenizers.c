/* What the names of tokenizers in GGUF files mean: the steps of the tokenizer.json that each was
 * converted from. */
#include <ferrule/ext/gguf.h>
#include <ferrule/plugin.h>

/* The parts of the regexes, escaped for JSON. */
#define LETTER "\\\\p{L}"
#define MARK "\\\\p{M}"
#define DIGIT "\\\\p{N}"
#define BREAK "\\\\r\\\\n"
#define SPACE "\\\\s"
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^" BREAK LETTER DIGIT "]?"
#define CASELESS "\\\\p{Lm}\\\\p{Lo}" MARK
#define UPPER "[\\\\p{Lu}\\\\p{Lt}" CASELESS "]"
#define LOWER "[\\\\p{Ll}" CASELESS "]"

/* What follows the words: numbers, symbols with what may trail them, and spaces. */
#define THE_REST(number, letters, trailing)                                                        \
    "|" number "| ?[^" SPACE letters DIGIT "]+[" trailing "]*|" SPACE "*[" BREAK "]+|" SPACE       \
    "+(?!\\\\S)|" SPACE "+"
#define PLAIN_WORDS(letters, number)                                                               \
    CONTRACTION "|" LEAD "[" letters "]+" THE_REST(number, letters, BREAK)
#define CASED_WORDS(ending, number)                                                                \
    LEAD UPPER "*" LOWER "+" ending "|" LEAD UPPER "+" LOWER "*" ending THE_REST(number, LETTER,   \
                                                                                 BREAK "/")

/* clang-format off */
#define BYTES(uses_regex)                                                                          \
    "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false,"              \
    " \"use_regex\": " #uses_regex "}"
#define SPLIT(regex)                                                                               \
    "{\"type\": \"Split\", \"pattern\": {\"Regex\": \"" regex "\"}, \"behavior\": \"Isolated\","   \
    " \"invert\": false}, " BYTES(false)
#define BYTE_LEVEL(normalizer, splitting, takes_whole_words)                                       \
    "{\"normalizer\": " normalizer ", \"decoder\": " BYTES(false) ","                              \
    " \"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [" splitting "]},"            \
    " \"model\": {\"type\": \"BPE\", \"ignore_merges\": " #takes_whole_words "}}"

#define NFC "{\"type\": \"NFC\"}"
#define EACH_DIGIT "{\"type\": \"Digits\", \"individual_digits\": true}"

static const char gpt2[]      = BYTE_LEVEL("null", BYTES(true), false);
static const char starcoder[] = BYTE_LEVEL("null", EACH_DIGIT ", " BYTES(true), false);
static const char llama3[]    = BYTE_LEVEL("null", SPLIT(PLAIN_WORDS(LETTER, DIGIT "{1,3}")), true);
static const char dbrx[]      = BYTE_LEVEL("null", SPLIT(PLAIN_WORDS(LETTER, DIGIT "{1,3}")), false);
static const char qwen2[]     = BYTE_LEVEL(NFC, SPLIT(PLAIN_WORDS(LETTER, DIGIT)), false);
static const char qwen35[]    = BYTE_LEVEL(NFC, SPLIT(PLAIN_WORDS(LETTER MARK, DIGIT)), false);
static const char tekken[]    = BYTE_LEVEL("null", SPLIT(CASED_WORDS("", DIGIT)), true);
static const char o200k[]     =
    BYTE_LEVEL("null", SPLIT(CASED_WORDS(CONTRACTION "?", DIGIT "{1,3}")), false);

static const char gemma4[] =
    "{\"normalizer\": {\"type\": \"Replace\", \"pattern\": {\"String\": \" \"},"
    "                  \"content\": \"\\u2581\"},"
    " \"model\": {\"type\": \"BPE\", \"byte_fallback\": true},"
    " \"decoder\": {\"type\": \"Sequence\", \"decoders\": ["
    "   {\"type\": \"Replace\", \"pattern\": {\"String\": \"\\u2581\"}, \"content\": \" \"},"
    "   {\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}]}}";
/* clang-format on */

static const char *const phi3_keeps_spaces[] = {"<unk>", "<s>", "<|endoftext|>", NULL};

static const fr_gguf_tokenizer_hook tokenizers[] = {
    {0, FR_GGUF_START_BY_DEFAULT, "llama", .architecture = "phi3",
     .keep_spaces = phi3_keeps_spaces},
    {0, FR_GGUF_START_BY_DEFAULT, "llama"},
    /* Early files wrongly say that it has no start token. */
    {0, FR_GGUF_START_ALWAYS, "gemma4", .steps = gemma4},
    {0, FR_GGUF_START_BY_DEFAULT, "gpt2", "llama-bpe", .steps = llama3},
    {0, FR_GGUF_START_BY_DEFAULT, "gpt2", "llama3", .steps = llama3},
    {0, FR_GGUF_START_BY_DEFAULT, "gpt2", "llama-v3", .steps = llama3},
    {0, FR_GGUF_START_BY_DEFAULT, "gpt2", "tekken", .steps = tekken},
    {0, FR_GGUF_START_BY_DEFAULT, "gpt2", "pixtral", .steps = tekken},
    {0, FR_GGUF_START_IF_SET, "gpt2", "dbrx", .steps = dbrx},
    {0, FR_GGUF_START_IF_SET, "gpt2", "smaug-bpe", .steps = dbrx},
    {0, FR_GGUF_START_IF_SET, "gpt2", "qwen2", .steps = qwen2},
    {0, FR_GGUF_START_IF_SET, "gpt2", "deepseek-r1-qwen", .steps = qwen2},
    {0, FR_GGUF_START_IF_SET, "gpt2", "qwen35", .steps = qwen35},
    {0, FR_GGUF_START_IF_SET, "gpt2", "gpt-4o", .steps = o200k},
    {0, FR_GGUF_START_IF_SET, "gpt2", "gpt-2", .steps = gpt2},
    {0, FR_GGUF_START_IF_SET, "gpt2", "smollm", .steps = starcoder},
    {0, FR_GGUF_START_IF_SET, "gpt2", "starcoder", .steps = starcoder},
    {0, FR_GGUF_START_IF_SET, "gpt2", "refact", .steps = starcoder},
};

static void register_all(fr_registry *registry) {
    for (size_t i = 0; i < sizeof tokenizers / sizeof tokenizers[0]; i++) {
        fr_gguf_tokenizer_hook hook = tokenizers[i];
        hook.struct_size = sizeof hook;
        fr_add_hook(registry, NULL, FR_GGUF_TOKENIZER_HOOK, &hook, FR_OPTIONAL);
    }
}

FR_PLUGIN("gguf-tokenizers", FERRULE_VERSION, register_all)
