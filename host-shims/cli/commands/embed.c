#include "embed/lines.h"
#include "embed/vectors.h"
#include "progress.h"
#include "session.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Texts go to the library a group at a time, so memory does not depend on how many there are. A
 * group is large enough to keep the device busy, and small enough for the bar to move. */
enum { GROUP_TEXTS = 8192, CPU_GROUP_BYTES = 1 << 15, GPU_GROUP_BYTES = 1 << 22 };

typedef struct job {
    const command_line *line;
    session opened;
    fr_embedder *embedder;
    line_reader reader; /* unused if the texts are operands */
    size_t operands_taken;
    vector_writer writer;
    int64_t truncated_total;

    /* The group in progress. */
    fr_embed_request request;
    char *texts;
    size_t capacity;
    uint64_t ends[GROUP_TEXTS];
    int64_t numbers[GROUP_TEXTS]; /* of their lines or operands */
    int32_t token_counts[GROUP_TEXTS];
    uint8_t truncated[GROUP_TEXTS];
} job;

static const char *given(const job *self, const char *flag_key) {
    return json_object_get_string(tree_get(self->line->flags, flag_key));
}

static fr_status choose_field(const job *self, const char *path, const char **field,
                              fr_error *error) {
    const char *format = given(self, "format");
    const char *ending = strrchr(path, '.');
    bool is_json = given(self, "field") ||
                   (ending && (!strcasecmp(ending, ".jsonl") || !strcasecmp(ending, ".ndjson")));
    if (format && strcmp(format, "jsonl") != 0 &&
        (strcmp(format, "text") != 0 || given(self, "field"))) {
        return FR_FAIL(error, USAGE_ERROR, "--format takes jsonl or, without --field, text");
    }
    is_json = format ? strcmp(format, "jsonl") == 0 : is_json;
    *field = !is_json ? NULL : given(self, "field") ? given(self, "field") : "text";
    return FR_OK;
}

static fr_status open_input(job *self, fr_error *error) {
    if (tree_length(self->line->operands) > 1) {
        return given(self, "input") || given(self, "format") || given(self, "field")
                   ? FR_FAIL(error, USAGE_ERROR,
                             "texts as arguments do not go with --input, --format or --field")
                   : FR_OK;
    }
    const char *path = given(self, "input") ? given(self, "input") : "-";
    const char *field;
    FR_TRY(choose_field(self, path, &field, error));
    FR_TRY(lines_open(&self->reader, path, field, error));
    struct stat in;
    struct stat out;
    const char *output = given(self, "output");
    bool is_named = output && strcmp(output, "-") != 0;
    if (self->reader.size >= 0 &&
        (is_named ? stat(output, &out) : fstat(STDOUT_FILENO, &out)) == 0 &&
        fstat(fileno(self->reader.file), &in) == 0 && in.st_dev == out.st_dev &&
        in.st_ino == out.st_ino) {
        return FR_FAIL(error, USAGE_ERROR, "%s the input file",
                       is_named ? "--output names" : "standard output is");
    }
    return FR_OK;
}

static fr_status open_model(job *self, fr_error *error) {
    session *opened = &self->opened;
    FR_TRY(session_open(opened, self->line, true, error));
    if (json_object_object_length(opened->engine_options) > 0) {
        return FR_FAIL(error, USAGE_ERROR, "embed starts no engine, so it cannot apply %s",
                       json_object_to_json_string(opened->engine_options));
    }
    if (!tree_get(opened->description, "embedding")) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "this model generates text; to pool its hidden states all the same, add "
                       "--option task=embed");
    }
    FR_TRY(session_load(opened, error));
    return fr_embedder_create(opened->model, &self->embedder, error);
}

static fr_status prepare_request(job *self, fr_error *error) {
    int64_t dimensions = tree_integer(self->line->flags, "dimensions");
    if (given(self, "dimensions") && dimensions == 0) {
        return FR_FAIL(error, USAGE_ERROR, "--dimensions must be at least 1");
    }
    self->request = (fr_embed_request){
        FR_SIZED(fr_embed_request),        .ends = self->ends,
        .prompt = given(self, "prompt"),   .prompt_name = given(self, "prompt_name"),
        .dimensions = (int32_t)dimensions, .token_counts = self->token_counts,
        .truncated = self->truncated};
    FR_TRY(fr_embedder_run(self->embedder, &self->request, error)); /* checks the settings */
    if (dimensions == 0) {
        dimensions = tree_integer(tree_get(self->opened.description, "embedding"), "dimensions");
    }
    self->request.vectors = allocated(malloc(GROUP_TEXTS * (size_t)dimensions * sizeof(float)));
    return vectors_open(&self->writer, given(self, "output"), (size_t)dimensions,
                        tree_bool(self->line->flags, "json"), error);
}

static fr_status next_text(job *self, const char **text, size_t *size, int64_t *number,
                           fr_error *error) {
    if (self->reader.file) {
        FR_TRY(lines_next(&self->reader, text, size, error));
        *number = self->reader.line_number;
    } else if (self->operands_taken + 1 < tree_length(self->line->operands)) {
        *text = tree_text_at(self->line->operands, ++self->operands_taken);
        *size = strlen(*text);
        *number = (int64_t)self->operands_taken;
    }
    return FR_OK;
}

static fr_status read_group(job *self, fr_error *error) {
    const char *device = tree_text(tree_get(self->opened.description, "device"), "kind");
    size_t enough_bytes = strcmp(device, "cpu") == 0 ? CPU_GROUP_BYTES : GPU_GROUP_BYTES;
    int32_t *count = &self->request.count;
    size_t used = 0;
    for (*count = 0; *count < GROUP_TEXTS && used < enough_bytes; ++*count) {
        if (*count > 0 && self->reader.file && lines_have_paused(&self->reader)) {
            break;
        }
        const char *text = NULL;
        size_t size = 0;
        FR_TRY(next_text(self, &text, &size, &self->numbers[*count], error));
        if (!text) {
            break;
        }
        if (used + size >= self->capacity) {
            self->capacity = used + size + enough_bytes;
            self->request.texts = self->texts = allocated(realloc(self->texts, self->capacity));
        }
        memcpy(self->texts + used, text, size);
        self->ends[*count] = used += size;
    }
    return FR_OK;
}

/* The library blames a text by its place in the group. */
static fr_status run_group(job *self, fr_error *error) {
    static const char opening[] = "text ";
    fr_error cause;
    fr_status status = fr_embedder_run(self->embedder, &self->request, &cause);
    if (status == FR_OK) {
        return FR_OK;
    }
    if (strncmp(cause.message, opening, strlen(opening)) != 0) {
        return FR_FAIL(error, status, "%s", cause.message);
    }
    char *reason;
    unsigned long index = strtoul(cause.message + strlen(opening), &reason, 10);
    return FR_FAIL(
        error, FR_BAD_FILE, "%s%s %" PRId64 "%s", self->reader.file ? self->reader.name : "",
        self->reader.file ? ", line" : "text", self->numbers[index % GROUP_TEXTS], reason);
}

static fr_status embed_groups(job *self, progress *bar, fr_error *error) {
    for (;;) {
        FR_TRY(read_group(self, error));
        if (self->request.count == 0) {
            return FR_OK;
        }
        FR_TRY(run_group(self, error));
        FR_TRY(vectors_write(&self->writer, &self->request, error));
        for (int32_t i = 0; i < self->request.count; i++) {
            self->truncated_total += self->truncated[i];
        }
        progress_update(bar, self->reader.bytes_read);
    }
}

static fr_status embed_all(job *self, fr_error *error) {
    FR_TRY(open_input(self, error));
    FR_TRY(open_model(self, error));
    FR_TRY(prepare_request(self, error));
    progress bar = progress_start(self->reader.size);
    bar.has_bar &= self->reader.file && !isatty(fileno(self->reader.file)) &&
                   !isatty(fileno(self->writer.file));
    fr_status status = embed_groups(self, &bar, error);
    progress_finish(&bar, self->reader.bytes_read);
    return status;
}

static fr_status embed(const command_line *line, fr_error *error) {
    job *self = allocated(calloc(1, sizeof *self));
    self->line = line;
    fr_status status = embed_all(self, error);
    status = vectors_close(&self->writer, status, error);
    if (status == FR_OK && (self->reader.file || self->truncated_total > 0)) {
        print_notice("embedded %" PRId64 " text%s; %" PRId64 " truncated to %s tokens",
                     self->writer.rows, self->writer.rows == 1 ? "" : "s", self->truncated_total,
                     tree_text(self->opened.description, "max_context"));
    }
    fr_embedder_destroy(self->embedder);
    session_end(&self->opened);
    lines_close(&self->reader);
    free(self->request.vectors);
    free(self->texts);
    free(self);
    return status;
}

static const flag flags[] = {
    {"input", FLAG_TEXT, "FILE", "a text on each line (default: standard input)"},
    {"format", FLAG_TEXT, "NAME", "of the input: text or jsonl (default: by the file's ending)"},
    {"field", FLAG_TEXT, "KEY", "the key of the text in JSON Lines (default: text)"},
    {"output", FLAG_TEXT, "FILE", "a .npy array, or else JSON Lines (default: standard output)"},
    {"dimensions", FLAG_COUNT, "N", "keep the first N elements of each vector"},
    {"prompt-name", FLAG_TEXT, "NAME", "put this prompt of the model's before each text"},
    {"prompt", FLAG_TEXT, "TEXT", "put this before each text instead"},
    {0},
};

const command embed_command = {
    .name = "embed",
    .operands = "MODEL [TEXT...]",
    .min_operands = 1,
    .max_operands = SIZE_MAX,
    .summary = "Turn texts into vectors with an embedding model",
    .flags = flags,
    .opens_model = true,
    .run = embed,
};
