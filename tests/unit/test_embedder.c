/* The embedder, as a C host uses it. */
#include "tiny_model.h"
#include "unit.h"

#include <stdlib.h>

enum { TEXTS = 400, LONG_TEXT = 100 };

static const char tokenizer[] =
    "{\"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": {\"a\": 1, \"b\": 2, \"c\": 3}}}";

typedef struct corpus {
    char texts[TEXTS * LONG_TEXT];
    uint64_t ends[TEXTS];
    float vectors[TEXTS][TINY_WIDTH];
    int32_t token_counts[TEXTS];
    uint8_t truncated[TEXTS];
    fr_embed_request request;
} corpus;

static int32_t length_of(int32_t text) { return text % 50 == 7 ? LONG_TEXT : text % 5; }

static corpus *make_corpus(void) {
    corpus *made = test_calloc(1, sizeof *made);
    uint64_t end = 0;
    for (int32_t i = 0; i < TEXTS; i++) {
        for (int32_t k = 0; k < length_of(i); k++) {
            made->texts[end++] = "abc"[(i + k * k) % 3];
        }
        made->ends[i] = end;
    }
    made->request = (fr_embed_request){FR_SIZED(fr_embed_request),
                                       TEXTS,
                                       made->texts,
                                       made->ends,
                                       .vectors = made->vectors[0],
                                       .token_counts = made->token_counts,
                                       .truncated = made->truncated};
    return made;
}

static fr_model *open_model(const char *options) {
    return tiny_model_open_with_text(TINY_TWO_GROUPS ", \"architectures\": [\"Qwen2ForCausalLM\"]",
                                     options, tokenizer);
}

static corpus *embed_corpus(const char *options) {
    fr_model *model = open_model(options);
    fr_embedder *embedder = NULL;
    corpus *all = make_corpus();
    assert_ok(fr_embedder_create(model, &embedder, &error));
    assert_ok(fr_embedder_run(embedder, &all->request, &error));
    fr_embedder_destroy(embedder);
    fr_model_close(model);
    return all;
}

static void threads_and_chunks_change_no_bit(void **state) {
    (void)state;
    corpus *whole = embed_corpus("\"task\": \"embed\", \"max_context\": 90, \"threads\": 1");
    corpus *cut = embed_corpus("\"task\": \"embed\", \"max_context\": 90, \"threads\": 3, "
                               "\"max_batch_tokens\": 21, \"max_sequences\": 4");
    assert_memory_equal(whole->vectors, cut->vectors, sizeof whole->vectors);
    for (int32_t i = 0; i < TEXTS; i++) {
        assert_int_equal(cut->token_counts[i], length_of(i) > 90 ? 90 : length_of(i));
        assert_int_equal(cut->truncated[i], length_of(i) > 90);
        assert_int_equal(cut->vectors[i][0] != 0, length_of(i) > 0);
    }
    test_free(whole);
    test_free(cut);
}

static void the_first_bad_text_is_named_and_the_embedder_lives_on(void **state) {
    (void)state;
    fr_model *model = open_model("\"task\": \"embed\", \"threads\": 3, \"max_batch_tokens\": 64");
    fr_embedder *embedder = NULL;
    corpus *all = make_corpus();
    assert_ok(fr_embedder_create(model, &embedder, &error));
    all->texts[all->ends[200]] = all->texts[all->ends[390]] = '\xFF';
    for (int attempt = 0; attempt < 3; attempt++) {
        assert_fails(fr_embedder_run(embedder, &all->request, &error), FR_INVALID_ARGUMENT,
                     "text 201: the text is not UTF-8");
    }
    all->request.count = 201;
    assert_ok(fr_embedder_run(embedder, &all->request, &error));
    all->ends[3] = 0;
    assert_fails(fr_embedder_run(embedder, &all->request, &error), FR_INVALID_ARGUMENT,
                 "text 3 ends before it starts");
    test_free(all);
    fr_embedder_destroy(embedder);
    fr_model_close(model);
}

static void a_model_has_one_embedder_or_one_engine(void **state) {
    (void)state;
    fr_embedder *embedder = NULL;
    fr_engine *engine = NULL;
    fr_model *model = open_model("");
    assert_fails(fr_embedder_create(model, &embedder, &error), FR_UNSUPPORTED, "generates");
    fr_model_close(model);

    model = open_model("\"task\": \"embed\"");
    assert_fails(fr_engine_create(model, NULL, &engine, &error), FR_UNSUPPORTED, "cannot generate");
    assert_ok(fr_embedder_create(model, &embedder, &error));
    assert_fails(fr_embedder_create(model, &embedder, &error), FR_WRONG_STATE, "has an embedder");
    fr_embedder_destroy(embedder);
    assert_ok(fr_embedder_create(model, &embedder, &error));
    fr_embedder_destroy(embedder);
    fr_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_and_chunks_change_no_bit),
        cmocka_unit_test(the_first_bad_text_is_named_and_the_embedder_lives_on),
        cmocka_unit_test(a_model_has_one_embedder_or_one_engine),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
