#include "acceptance.h"

#include "terminal.h"

#include <stdio.h>

void acceptance_add(acceptance *self, const json_object *statistics, int sign) {
    json_object *verified = tree_get(statistics, "verified_drafts");
    json_object *accepted = tree_get(statistics, "accepted_drafts");
    self->positions = tree_length(verified) < FR_MAX_DRAFTS ? tree_length(verified) : FR_MAX_DRAFTS;
    for (size_t i = 0; i < self->positions; i++) {
        self->verified[i] += sign * json_object_get_int64(json_object_array_get_idx(verified, i));
        self->accepted[i] += sign * json_object_get_int64(json_object_array_get_idx(accepted, i));
    }
}

json_object *acceptance_list(const acceptance *self) {
    json_object *list = tree_new_list();
    for (size_t i = 0; i < self->positions; i++) {
        json_object *position = tree_new_map();
        tree_set_integer(position, "verified", self->verified[i]);
        tree_set_integer(position, "accepted", self->accepted[i]);
        tree_append(list, position);
    }
    return list;
}

char *acceptance_text(const json_object *list) {
    char *text = NULL;
    size_t size;
    FILE *stream = allocated(open_memstream(&text, &size));
    for (size_t i = 0; i < tree_length(list); i++) {
        json_object *position = json_object_array_get_idx(list, i);
        double accepted = tree_real(position, "accepted");
        double verified = tree_real(position, "verified");
        (void)fprintf(stream, "%s%.0f of %.0f", i ? ", " : "", accepted, verified);
        if (verified > 0) {
            (void)fprintf(stream, " (%.0f%%)", 100 * accepted / verified);
        }
    }
    return allocated(fclose(stream) == 0 ? text : NULL);
}
