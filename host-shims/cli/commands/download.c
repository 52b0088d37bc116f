#include "command.h"
#include "hub/hub.h"

#include <stdio.h>

static fr_status download(const command_line *line, fr_error *error) {
    char folder[PATH_MAX];
    bool weights = !tree_bool(line->flags, "no_weights");
    fr_status status = hub_resolve(tree_text_at(line->operands, 0), weights, folder, error);
    if (!tree_bool(line->flags, "json")) {
        if (status == FR_OK) {
            puts(folder);
        }
        return status;
    }
    /* A program that calls this leaves standard error to the progress bar, so it gets a failure
     * here instead. */
    json_object *reply = tree_new_map();
    if (status == FR_OK) {
        tree_set_text(reply, "folder", folder);
    } else {
        tree_set_text(reply, "error", error->message);
        tree_set_integer(reply, "status", status);
        error->message[0] = '\0';
    }
    tree_print(reply);
    json_object_put(reply);
    return status;
}

const command download_command = {
    .name = "download",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Fetch a model into the Hugging Face cache, and print its folder or GGUF file",
    .flags =
        (const flag[]){{"no-weights", FLAG_SWITCH, NULL, "only the config and the tokenizer"}, {0}},
    .run = download,
};
