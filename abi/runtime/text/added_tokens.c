#include "text/added_tokens.h"

#include "text/utf8.h"

#include <stdlib.h>

typedef struct entry {
    added_token token;
    bool normalized;
} entry;

typedef struct reading {
    const vocabulary *model_tokens;
    const pipeline *normalizers;
    added_tokens *added;
    ARRAY(entry) entries; /* in the order of added->contents */
    int32_t next_id;
    step_work work;
} reading;

/* The tokenizers package pays no heed to an entry's "id", so models were trained with this one:
 * the model's id for the same text, or else the next after the vocabulary. */
static fr_status assign_id(reading *job, span content, int32_t *id) {
    vocabulary *contents = &job->added->contents;
    *id = vocabulary_id(contents, content);
    if (*id != NO_TOKEN) {
        return FR_OK;
    }
    *id = vocabulary_id(job->model_tokens, content);
    if (*id == NO_TOKEN) {
        *id = job->next_id++;
    }
    return vocabulary_add(contents, content, *id, job->work.error);
}

static fr_status read_entry(reading *job, json_object *description) {
    fields in = fields_start(description, "added_tokens", job->work.error);
    span content = fields_text(&in, "content");
    fields_count(&in, "id");
    bool special = fields_bool(&in, "special", false);
    entry next = {.normalized = fields_bool(&in, "normalized", !special)};
    next.token.single_word = fields_bool(&in, "single_word", false);
    next.token.lstrip = fields_bool(&in, "lstrip", false);
    next.token.rstrip = fields_bool(&in, "rstrip", false);
    FR_TRY(fields_finish(&in));
    if (content.size == 0) {
        return FR_OK;
    }
    FR_TRY(assign_id(job, content, &next.token.id));
    added_tokens *added = job->added;
    size_t index = vocabulary_position(&added->contents, next.token.id);
    if (index < job->entries.count) {
        job->entries.items[index] = next; /* the later of two entries for one text wins */
    } else if (!ARRAY_PUSH(&job->entries, next)) {
        return FR_FAIL_MEMORY(in.error);
    }
    if (special && vocabulary_id(&added->special, content) == NO_TOKEN) {
        return vocabulary_add(&added->special, content, next.token.id, in.error);
    }
    return FR_OK;
}

static fr_status add_form(reading *job, size_t index) {
    span content = text_list_get(&job->added->contents.texts, index);
    piece form = {content};
    if (job->entries.items[index].normalized) {
        FR_TRY(pipeline_normalize(job->normalizers, form, &job->work, &form));
    }
    if (form.text.size == 0) {
        return FR_FAIL(job->work.error, FR_BAD_FILE, "added_tokens: \"%.*s\" normalizes to nothing",
                       QUOTED(content));
    }
    return text_list_add(&job->added->forms, form.text, job->work.error);
}

static fr_status read_all(reading *job, json_object *list) {
    added_tokens *added = job->added;
    for (size_t i = 0; i < json_list_size(list); i++) {
        FR_TRY(read_entry(job, json_object_array_get_idx(list, i)));
    }
    for (size_t i = 0; i < job->entries.count; i++) {
        FR_TRY(add_form(job, i));
    }
    /* Only now have the forms stopped moving. */
    for (size_t i = 0; i < job->entries.count; i++) {
        entry *next = &job->entries.items[i];
        token_finder *finder = next->normalized ? &added->normalized : &added->raw;
        next->token.text = text_list_get(&added->forms, i);
        if (!ARRAY_PUSH(&finder->tokens, next->token)) {
            return FR_FAIL_MEMORY(job->work.error);
        }
    }
    FR_TRY(token_finder_index(&added->raw, job->work.error));
    return token_finder_index(&added->normalized, job->work.error);
}

fr_status added_tokens_read(json_object *list, const vocabulary *model_tokens,
                            const pipeline *normalizers, added_tokens *added, fr_error *error) {
    match_memory matches = {0};
    reading job = {model_tokens, normalizers, added, .next_id = (int32_t)model_tokens->ids.count,
                   .work = {.matches = &matches, .error = error}};
    fr_status status = read_all(&job, list);
    free(job.entries.items);
    step_work_release(&job.work);
    match_memory_release(&matches);
    return status;
}

void added_tokens_release(added_tokens *added) {
    vocabulary_release(&added->contents);
    text_list_release(&added->forms);
    vocabulary_release(&added->special);
    free(added->raw.tokens.items);
    free(added->normalized.tokens.items);
}

bool added_tokens_text(const added_tokens *added, int32_t id, span *text) {
    if (!vocabulary_text(&added->contents, id, text)) {
        return false;
    }
    *text = text_list_get(&added->forms, vocabulary_position(&added->contents, id));
    return true;
}
