#include "text/framing.h"

#include "text/utf8.h"

#include <stdlib.h>

static fr_status add_id(fields *in, json_object *id, id_list *ids) {
    int64_t value = json_object_is_type(id, json_type_int) ? json_object_get_int64(id) : -1;
    if (value < 0 || value >= TOKEN_ID_LIMIT) {
        return fields_fail(in, FR_BAD_FILE, "%.200s is not a token id", json_text(id));
    }
    return ARRAY_PUSH(ids, (int32_t)value) ? FR_OK : FR_FAIL_MEMORY(in->error);
}

static fr_status add_special_token(fields *in, json_object *known, json_object *name,
                                   id_list *ids) {
    span text = json_span(name);
    json_object *list = json_find(json_object_object_get(known, text.data), "ids");
    if (!json_object_is_type(list, json_type_array)) {
        return fields_fail(in, FR_BAD_FILE, "special_tokens has no ids for \"%.*s\"", QUOTED(text));
    }
    for (size_t i = 0; i < json_list_size(list); i++) {
        FR_TRY(add_id(in, json_object_array_get_idx(list, i), ids));
    }
    return FR_OK;
}

static fr_status read_template(fields *in, framing *frame) {
    json_object *single = fields_required(in, "single", json_type_array);
    json_object *known = fields_required(in, "special_tokens", json_type_object);
    fields_any(in, "pair"); /* texts are encoded one at a time */
    int sequences = 0;
    for (size_t i = 0; i < json_list_size(single); i++) {
        json_object *item = json_object_array_get_idx(single, i);
        json_object *name = json_find(item, "SpecialToken.id");
        if (json_object_is_type(name, json_type_string)) {
            FR_TRY(add_special_token(in, known, name, sequences ? &frame->after : &frame->before));
        } else if (span_equals(json_span(json_find(item, "Sequence.id")), SPAN("A"))) {
            sequences++;
        } else {
            return fields_fail(in, FR_UNSUPPORTED, "%.200s is not supported in single",
                               json_text(item));
        }
    }
    if (sequences != 1) {
        return fields_fail(in, FR_UNSUPPORTED, "single must hold the sequence A exactly once");
    }
    return FR_OK;
}

/* Each of cls and sep is [text, id]. */
static fr_status read_cls_and_sep(fields *in, framing *frame) {
    FR_TRY(add_id(in, json_find(fields_required(in, "cls", json_type_array), "1"), &frame->before));
    return add_id(in, json_find(fields_required(in, "sep", json_type_array), "1"), &frame->after);
}

/* In a post-processor these change only offsets, which are not reported. */
static void accept_offset_settings(fields *in) {
    fields_any(in, "add_prefix_space");
    fields_any(in, "trim_offsets");
    fields_any(in, "use_regex");
}

static fr_status read_processor(json_object *description, framing *frame, fr_error *error) {
    fields in = fields_start(description, "post_processor", error);
    const char *type = fields_type(&in);
    if (strcmp(type, "Sequence") == 0) {
        json_object *list = fields_required(&in, "processors", json_type_array);
        for (size_t i = 0; i < json_list_size(list); i++) {
            FR_TRY(read_processor(json_object_array_get_idx(list, i), frame, error));
        }
    } else if (strcmp(type, "ByteLevel") == 0) {
        accept_offset_settings(&in);
    } else if (frame->before.count + frame->after.count > 0) {
        fields_fail(&in, FR_UNSUPPORTED, "this step is not supported after one that adds tokens");
    } else if (strcmp(type, "TemplateProcessing") == 0) {
        FR_TRY(read_template(&in, frame));
    } else if (strcmp(type, "RobertaProcessing") == 0 || strcmp(type, "BertProcessing") == 0) {
        accept_offset_settings(&in);
        FR_TRY(read_cls_and_sep(&in, frame));
    } else {
        fields_fail(&in, FR_UNSUPPORTED, "this step is not supported");
    }
    return fields_finish(&in);
}

fr_status framing_read(fields *file, framing *frame) {
    /* These hold the arguments of the last call before the file was saved. transformers sets both
     * anew for each call, and keeps only the side that it cuts. */
    fields_optional(file, "padding", json_type_object);
    json_object *truncation = fields_optional(file, "truncation", json_type_object);
    const char *direction = json_object_get_string(json_find(truncation, "direction"));
    frame->cuts_left = direction && strcmp(direction, "Left") == 0;
    json_object *processor = fields_any(file, "post_processor");
    return processor ? read_processor(processor, frame, file->error) : file->status;
}

void framing_release(framing *frame) {
    free(frame->before.items);
    free(frame->after.items);
}
