#include "session.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

static fr_status refuse_name(const char *name, json_object *paths, fr_error *error) {
    json_object *names = tree_new_list();
    json_object_iter entry;
    json_object_object_foreachC(paths, entry) {
        tree_append(names, allocated(json_object_new_string(entry.key)));
    }
    char *known = tree_join(names);
    fr_status status =
        FR_FAIL(error, USAGE_ERROR, "there is no folder \"%s\"; the folders are %s", name, known);
    free(known);
    json_object_put(names);
    return status;
}

static fr_status print_path(const command_line *line, fr_error *error) {
    json_object *runtime = NULL;
    FR_TRY(describe_runtime(line, &runtime, error));
    const char *name = tree_text_at(line->operands, 0);
    json_object *paths = tree_get(runtime, "paths");
    char backends[PATH_MAX + sizeof TRITON_FOLDER];
    (void)snprintf(backends, sizeof backends, "%s/" TRITON_FOLDER, tree_text(paths, "lib"));
    tree_set_text(paths, "triton-backends", backends);
    fr_status status = FR_OK;
    if (!tree_get(paths, name)) {
        status = refuse_name(name, paths, error);
    } else if (tree_bool(line->flags, "json")) {
        tree_print(tree_get(paths, name));
    } else {
        puts(tree_text(paths, name));
    }
    json_object_put(runtime);
    return status;
}

const command path_command = {
    .name = "path",
    .operands = "include|lib|plugins|triton-backends",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Print an installed folder",
    .run = print_path,
};
