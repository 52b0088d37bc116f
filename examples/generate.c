/* A complete host: continues a prompt greedily, and prints the text as it comes.
 *
 *     cc generate.c $(pkg-config --cflags --libs ferrule) -o generate
 *     ./generate "$(ferrule download HuggingFaceTB/SmolLM2-135M-Instruct)" "Once upon a time"
 */
#include <ferrule/host.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static bool generate(fr_engine *engine, const char *prompt, fr_error *error) {
    const fr_sampling greedy = {FR_SIZED(fr_sampling), .temperature = 0};
    const fr_request request = {
        FR_SIZED(fr_request),        .flags = FR_REQUEST_STREAM, .text = prompt,
        .text_size = strlen(prompt), .max_tokens = 32,           .sampling = &greedy,
    };
    const fr_request *requests[] = {&request};
    uint64_t id;
    if (fr_engine_submit(engine, requests, 1, &id, error) != FR_OK) {
        return false;
    }

    int32_t finish_reason = FR_UNFINISHED;
    while (finish_reason == FR_UNFINISHED) {
        fr_event *event;
        if (fr_engine_poll(engine, id, FR_WAIT_FOREVER, &event, error) != FR_OK) {
            return false;
        }
        (void)fwrite(event->text, 1, event->text_size, stdout);
        (void)fflush(stdout);
        finish_reason = event->finish_reason;
        if (finish_reason == FR_FINISH_ERROR) {
            *error = *event->error;
        }
        fr_event_free(event);
    }
    putchar('\n');
    return finish_reason != FR_FINISH_ERROR;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        (void)fprintf(stderr, "usage: %s MODEL_FOLDER PROMPT\n", argv[0]);
        return 2;
    }
    fr_error error;
    fr_runtime *runtime = NULL;
    fr_model *model = NULL;
    fr_engine *engine = NULL;

    /* Each NULL stands for the default options; fr_msgpack_from_json makes others. */
    bool succeeded = fr_runtime_create(FR_ABI_VERSION, NULL, &runtime, &error) == FR_OK &&
                     fr_model_open(runtime, argv[1], NULL, &model, &error) == FR_OK &&
                     fr_engine_create(model, NULL, &engine, &error) == FR_OK &&
                     generate(engine, argv[2], &error);
    if (!succeeded) {
        (void)fprintf(stderr, "%s\n", error.message);
    }

    fr_engine_destroy(engine);
    fr_model_close(model);
    fr_runtime_destroy(runtime);
    return succeeded ? 0 : 1;
}
