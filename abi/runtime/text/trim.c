/* The Strip normalizer, which has only its name in common with the Strip decoder. */
#include "text/characters.h"
#include "text/pipeline.h"
#include "text/utf8.h"

typedef struct trim {
    bool left;
    bool right;
} trim;

static void read_settings(fields *in, void *settings) {
    trim *self = settings;
    self->left = fields_required_bool(in, "strip_left");
    self->right = fields_required_bool(in, "strip_right");
}

static fr_status normalize(const void *settings, piece in, piece_buffer *out, match_memory *matches,
                           fr_error *error) {
    (void)matches;
    const trim *self = settings;
    size_t start = 0;
    size_t end = in.text.size;
    for (size_t next = start; self->left && start < end && is_space(utf8_next(in.text, &next));) {
        start = next;
    }
    for (size_t next = end;
         self->right && start < end && is_space(utf8_previous(in.text, &next));) {
        end = next;
    }
    return piece_append(out, piece_between(in, start, end), error);
}

const text_step_type trim_step = {"Strip", sizeof(trim), read_settings, .normalize = normalize};
