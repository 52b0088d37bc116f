#include "text/word_model.h"

fr_status word_output_add_unknown(word_output *out, int32_t unknown) {
    if (unknown == NO_TOKEN) {
        return fail_without_unknown(out->error);
    }
    return word_output_add(out, unknown);
}

fr_status fail_without_unknown(fr_error *error) {
    return FR_FAIL(error, FR_BAD_FILE,
                   "the text needs the tokenizer's unk_token, which is not in its vocabulary");
}

void find_byte_tokens(const vocabulary *tokens, bool byte_fallback, int32_t ids[256]) {
    for (unsigned byte = 0; byte < 256; byte++) {
        char name[8];
        span text = {name, (size_t)snprintf(name, sizeof name, "<0x%02X>", byte)};
        ids[byte] = byte_fallback ? vocabulary_id(tokens, text) : NO_TOKEN;
    }
}

bool has_byte_tokens(const int32_t ids[256], span text) {
    for (size_t i = 0; i < text.size; i++) {
        if (ids[(uint8_t)text.data[i]] == NO_TOKEN) {
            return false;
        }
    }
    return true;
}
