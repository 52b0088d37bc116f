#include "command.h"
#include "compose/layout.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

static const uint64_t default_shard_size = 5000000000;

static fr_status read_flags(const command_line *line, composition *self, fr_error *error) {
    json_object *shard_size = tree_get(line->flags, "shard_bytes");
    self->base_name = tree_text_at(line->operands, 0);
    self->base_reset = tree_bool(line->flags, "base_reset_token");
    self->audio = tree_bool(line->flags, "enable_audio");
    self->asr_model = json_object_get_string(tree_get(line->flags, "asr_model"));
    self->shard_size = shard_size ? json_object_get_uint64(shard_size) : default_shard_size;
    const char *fault =
        !*tree_text(line->flags, "output")     ? "compose needs --output DIR"
        : self->asr_model && !self->audio      ? "--asr-model needs --enable-audio"
        : self->asr_model && !*self->asr_model ? "--asr-model is empty"
        : !self->shard_size                    ? "--shard-bytes must be above 0"
        : json_object_object_length(line->model_flags)
            ? "compose runs no model, so it takes no --dtype, --device or other model option"
            : NULL;
    return fault ? FR_FAIL(error, USAGE_ERROR, "%s", fault) : FR_OK;
}

static fr_status read_inputs(const command_line *line, composition *self, fr_error *error) {
    FR_TRY(base_open(&self->base, self->base_name, error));
    self->adapters = allocated(calloc(tree_length(line->operands), sizeof *self->adapters));
    for (size_t i = 1; i < tree_length(line->operands); i++) {
        FR_TRY(adapter_open(&self->adapters[self->adapter_count++], tree_text_at(line->operands, i),
                            &self->base, error));
    }
    FR_TRY(tokens_open(&self->tokens, &self->base, error));
    if (self->asr_model && !tokens_is_utf8(&self->tokens, self->asr_model)) {
        return FR_FAIL(error, USAGE_ERROR, "--asr-model is not UTF-8");
    }
    return choose_controls(self, error);
}

static void report(const command_line *line, const composition *self, const output *out) {
    if (self->tokens.unused < 0) {
        print_notice("warning: the base has no <|unused_N|> token, so each new token is as likely "
                     "to be sampled as an average one");
    }
    if (tree_bool(line->flags, "json")) {
        json_object *index = describe_adapters(self);
        tree_print(index);
        json_object_put(index);
        return;
    }
    print_line("Composed %s", out->target);
    for (size_t i = self->base_reset; i < self->control_count; i++) {
        const adapter *owner = self->controls[i].adapter;
        print_line("  %s: %s, rank %d, control token %d", owner->name,
                   adapter_kind_names[owner->kind], owner->rank, self->controls[i].id);
    }
}

static fr_status compose_into(const command_line *line, composition *self, layout *tensors,
                              output *out, fr_error *error) {
    FR_TRY(read_flags(line, self, error));
    FR_TRY(output_choose(out, tree_text(line->flags, "output"), error));
    FR_TRY(read_inputs(line, self, error));
    FR_TRY(layout_plan(tensors, self, error));
    FR_TRY(output_begin(out, error));
    FR_TRY(tokens_write(&self->tokens, out, error));
    FR_TRY(write_template(self, out, error));
    FR_TRY(write_shards(tensors, self, out, error));
    FR_TRY(write_side_files(self, out, error));
    FR_TRY(output_commit(out, error));
    report(line, self, out);
    return FR_OK;
}

static fr_status compose(const command_line *line, fr_error *error) {
    composition self = {0};
    layout tensors = {0};
    output out = {0};
    fr_status status = compose_into(line, &self, &tensors, &out, error);
    output_end(&out);
    free(tensors.tensors);
    for (size_t i = 0; i < self.control_count; i++) {
        fr_buffer_free(&self.controls[i].replaced);
        fr_buffer_free(&self.controls[i].invocation);
    }
    for (size_t i = 0; i < self.adapter_count; i++) {
        adapter_close(&self.adapters[i]);
    }
    free(self.controls);
    free(self.adapters);
    free(self.base_template);
    tokens_close(&self.tokens);
    base_close(&self.base);
    return status;
}

const command compose_command = {
    .name = "compose",
    .operands = "MODEL [NAME=]ADAPTER...",
    .min_operands = 2,
    .max_operands = SIZE_MAX,
    .summary = "Join a Granite model and PEFT adapters into a Granite Switch checkpoint",
    .flags =
        (const flag[]){
            {"output", FLAG_TEXT, "DIR", "the folder to make; required"},
            {"base-reset-token", FLAG_SWITCH, NULL,
             "add <|base_reset|>, which returns to the base"},
            {"enable-audio", FLAG_SWITCH, NULL, "add <|audio|>, which a transcript replaces"},
            {"asr-model", FLAG_TEXT, "NAME", "the speech recogniser to record in the config"},
            {"shard-bytes", FLAG_UINT64, "N", "the most tensor data in a file (default: 5 GB)"},
            {0},
        },
    .run = compose,
};
