/* encode_texts TOKENIZER MAX_IDS [left] [bare] [lowercase]
 * Reads texts that each end with the byte 0xFF, and packs their ids into one list. Prints a line
 * for each: 1 if it was cut or else 0, and its ids. */
#include "text/tokenizer.h"

#include <stdlib.h>

static bool has_word(char **words, const char *word) {
    while (*words && strcmp(*words, word) != 0) {
        words++;
    }
    return *words != NULL;
}

static fr_status print_ids(const fr_tokenizer *tokenizer, span text,
                           const encode_settings *settings, id_list *ids, fr_error *error) {
    size_t first = ids->count;
    bool was_cut;
    FR_TRY(tokenizer_encode(tokenizer, text, settings, ids, &was_cut, error));
    printf("%d", was_cut);
    for (size_t i = first; i < ids->count; i++) {
        printf(" %d", ids->items[i]);
    }
    putchar('\n');
    return FR_OK;
}

int main(int count, char **arguments) {
    if (count < 3) {
        return 2;
    }
    encode_settings settings = {.max_ids = strtoull(arguments[2], NULL, 10),
                                .cut_left = has_word(arguments + 3, "left"),
                                .bare = has_word(arguments + 3, "bare"),
                                .lowercase = has_word(arguments + 3, "lowercase")};
    fr_tokenizer *tokenizer = NULL;
    fr_error error;
    id_list ids = {0};
    char *text = NULL;
    size_t capacity = 0;
    fr_status status = fr_tokenizer_open(arguments[1], &tokenizer, &error);
    for (ssize_t size; status == FR_OK && (size = getdelim(&text, &capacity, 0xFF, stdin)) > 0;) {
        status = print_ids(tokenizer, (span){text, (size_t)size - 1}, &settings, &ids, &error);
    }
    if (status != FR_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
    }
    free(text);
    free(ids.items);
    fr_tokenizer_close(tokenizer);
    return status != FR_OK;
}
