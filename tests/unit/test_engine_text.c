/* Text, end tokens and stop strings, on a model whose replies are scripted through its sampling. */
#include "engine_rig.h"
#include "support/array.h"
#include "text/utf8.h"

#include <stdio.h>
#include <stdlib.h>

/* Ids below 256 are bytes. The rest of the model's vocabulary is padding. */
enum { SPACE = 256, HELLO, WOR, LD, STOP_ST, OP_NOW, END, LAST = -1 };
static const char *const pieces[] = {"▁", "▁Hello", "▁wor", "ld", "!<st", "op>now", "the▁end"};

static fr_model *model;

static void write_tokenizer(FILE *file) {
    (void)fputs("{\"normalizer\": {\"type\": \"Prepend\", \"prepend\": \"▁\"}, "
                "\"decoder\": {\"type\": \"Sequence\", \"decoders\": ["
                "{\"type\": \"Replace\", \"pattern\": {\"String\": \"▁\"}, \"content\": \" \"}, "
                "{\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}, "
                "{\"type\": \"Strip\", \"content\": \" \", \"start\": 1, \"stop\": 0}]}, "
                "\"model\": {\"type\": \"BPE\", \"byte_fallback\": true, \"merges\": [], "
                "\"vocab\": {",
                file);
    for (int id = 0; id < SPACE; id++) {
        (void)fprintf(file, "\"<0x%02X>\": %d, ", id, id);
    }
    for (int id = SPACE; id <= END; id++) {
        (void)fprintf(file, "\"%s\": %d%s", pieces[id - SPACE], id, id < END ? ", " : "}}}");
    }
}

static void open_model(void) {
    char *json = NULL;
    size_t size;
    FILE *file = open_memstream(&json, &size);
    assert_non_null(file);
    write_tokenizer(file);
    assert_int_equal(fclose(file), 0);
    model = tiny_model_open_with_text(TINY_LLAMA ", \"eos_token_id\": [300, 262]", "\"threads\": 1",
                                      json);
    free(json);
}

/* Streams the request and checks it against the unstreamed run. */
static outcome run_both_ways(fr_engine *engine, fr_request request) {
    outcome whole = rig_run(engine, request);
    assert_int_equal(whole.events, 1);
    request.flags |= FR_REQUEST_STREAM;
    uint64_t id = 0;
    rig_submit(engine, &request, 1, &id);
    outcome streamed = {0};
    while (streamed.finish_reason == FR_UNFINISHED) {
        rig_poll(engine, id, &streamed);
        assert_int_equal(utf8_valid_size((span){streamed.text, streamed.text_size}),
                         streamed.text_size);
    }
    assert_same_outcome(&streamed, &whole);
    return whole;
}

typedef struct scripted_case {
    int32_t script[8]; /* distinct ids, then LAST */
    const char *stop;
    const char *text;
    int32_t token_count;
    int32_t finish_reason;
    uint32_t flags;
    int32_t stop_token;
} scripted_case;

/* Each token of the script is the likeliest until the presence penalty takes it away. */
static void check_case(fr_engine *engine, const scripted_case *tested) {
    float bias[8];
    int32_t count = 0;
    for (; tested->script[count] != LAST; count++) {
        bias[count] = 1000.0F * (float)(8 - count);
    }
    fr_sampling sampling = {FR_SIZED(fr_sampling), .presence_penalty = 1e5F, .bias_count = count,
                            .bias_tokens = tested->script, .bias_values = bias};
    fr_request request = rig_request((const int32_t[]){HELLO}, 1, count);
    request.flags = tested->flags;
    request.sampling = &sampling;
    request.stop_strings = (const char *[]){"never", tested->stop};
    request.stop_string_count = tested->stop ? 2 : 0;
    request.stop_tokens = &tested->stop_token;
    request.stop_token_count = tested->stop_token != 0;
    outcome result = run_both_ways(engine, request);
    assert_string_equal(result.text, tested->text);
    assert_int_equal(result.finish_reason, tested->finish_reason);
    assert_int_equal(result.token_count, tested->token_count);
    assert_memory_equal(result.tokens, tested->script,
                        (size_t)result.token_count * sizeof(int32_t));
}

static void stops_where_it_should(void **state) {
    static const scripted_case cases[] = {
        /* The prompt is context, so the first space stays. */
        {{WOR, LD, LAST}, NULL, " world", 2, FR_FINISH_LENGTH},
        {{WOR, END, LD, LAST}, NULL, " wor", 2, FR_FINISH_STOP},
        {{WOR, 300, LAST}, NULL, " wor", 2, FR_FINISH_STOP},
        {{WOR, END, LD, LAST}, NULL, " worthe endld", 3, FR_FINISH_LENGTH, FR_REQUEST_IGNORE_EOS},
        {{END, WOR, LD, LAST}, NULL, "the end", 2, FR_FINISH_STOP, FR_REQUEST_IGNORE_EOS, WOR},
        {{WOR, END, LD, LAST}, NULL, "", 2, FR_FINISH_STOP, FR_REQUEST_NO_TEXT},
        {{LD, STOP_ST, OP_NOW, WOR, LAST}, "<stop>", "ld!", 3, FR_FINISH_STOP},
        {{LD, STOP_ST, OP_NOW, LAST}, "<stop>", "ld!", 3, FR_FINISH_STOP},
        {{LD, OP_NOW, WOR, LAST}, ">n", "ldop", 2, FR_FINISH_STOP},
        {{WOR, LD, LAST}, "Hello w", " world", 2, FR_FINISH_LENGTH},
        /* Text that was held back for a stop string that never came. */
        {{LD, STOP_ST, WOR, LAST}, "<stop>", "ld!<st wor", 3, FR_FINISH_LENGTH},
        {{LD, STOP_ST, LAST}, "<stop>", "ld!<st", 2, FR_FINISH_LENGTH},
        {{LD, STOP_ST, END, LAST}, "<stop>", "ld!<st", 3, FR_FINISH_STOP},
        /* Characters that span tokens. */
        {{0xE2, 0x82, 0xAC, LD, LAST}, NULL, "€ld", 4, FR_FINISH_LENGTH},
        {{LD, 0xE2, 0x82, 0xAC, LAST}, "€", "ld", 4, FR_FINISH_STOP},
        {{LD, 0xE2, LAST}, NULL, "ld\xEF\xBF\xBD", 2, FR_FINISH_LENGTH},
    };
    fr_engine *engine = rig_start_engine(model, *state, "");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        check_case(engine, &cases[i]);
    }
    rig_stop(engine);
}

static void the_text_is_the_decoded_ids(void **state) {
    fr_engine *engine = rig_start_engine(model, *state, "");
    const fr_tokenizer *tokenizer = NULL;
    assert_ok(fr_model_tokenizer(model, &tokenizer, &error));
    const int32_t prompt[] = {LD, WOR};
    for (uint64_t seed = 0; seed < 8; seed++) {
        fr_sampling sampling = {FR_SIZED(fr_sampling), .temperature = 5, .seed = seed};
        fr_request request = rig_request(prompt, 2, 100);
        request.flags = FR_REQUEST_IGNORE_EOS;
        request.sampling = &sampling;
        outcome result = run_both_ways(engine, request);
        int32_t ids[102] = {LD, WOR};
        memcpy(ids + 2, result.tokens, 100 * sizeof *ids);
        fr_buffer text;
        assert_ok(fr_tokenizer_decode(tokenizer, ids, 102, 0, &text, &error));
        assert_int_equal(strlen("ld wor") + result.text_size, text.size);
        assert_memory_equal(result.text, (char *)text.data + strlen("ld wor"), result.text_size);
        fr_buffer_free(&text);
    }
    rig_stop(engine);
}

static void a_text_prompt_is_its_ids(void **state) {
    (void)state;
    fr_engine *engine = rig_start_engine(model, "", "");
    fr_request request = rig_request((const int32_t[]){SPACE, 'a', 0, 'b'}, 4, 10);
    request.flags = FR_REQUEST_PROMPT_LOGPROBS;
    outcome from_ids = rig_run(engine, request);
    request.tokens = NULL;
    request.token_count = 0;
    request.text = "a\0bc";
    request.text_size = 3;
    outcome from_text = rig_run(engine, request);
    assert_int_equal(from_text.prompt_tokens, 4);
    assert_same_outcome(&from_text, &from_ids);

    uint64_t id;
    const fr_request *pointer = &request;
    request.text = "a\xFF!";
    assert_fails(fr_engine_submit(engine, &pointer, 1, &id, &error), FR_INVALID_ARGUMENT, "UTF-8");
    request.text_size = 0;
    assert_fails(fr_engine_submit(engine, &pointer, 1, &id, &error), FR_INVALID_ARGUMENT, "empty");
    rig_stop(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_AND_WITHOUT_OVERLAP(stops_where_it_should),
        WITH_AND_WITHOUT_OVERLAP(the_text_is_the_decoded_ids),
        cmocka_unit_test(a_text_prompt_is_its_ids),
    };
    open_model();
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    fr_model_close(model);
    return failed;
}
