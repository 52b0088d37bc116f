/* Reading a checkpoint into a loaded model, from the same parts that opening it reads. */
#include "checkpoint/quantisation.h"
#include "checkpoint/scales.h"
#include "step/model.h"
#include "support/boundary.h"

#include <stdlib.h>

/* Without a prefix, opens the checkpoint. */
static fr_status read_part(checkpoint *files, const char *folder, const char *inner,
                           const char *prefix, fr_error *error) {
    char *path;
    fr_status status = path_inside(folder, inner, &path, NULL, error);
    if (status == FR_OK) {
        status = prefix ? checkpoint_attach(files, path, prefix, error)
                        : checkpoint_open(path, files, error);
    }
    free(path);
    return status;
}

/* Its keys say how to read its tensors, and change nothing else. */
static fr_status read_gguf(const fr_model *model, const char *path, checkpoint *files,
                           fr_error *error) {
    gguf_file file;
    gguf_translation translation = {0};
    fr_status status = gguf_open(path, &file, error);
    if (status == FR_OK) {
        status = blame_file(path, gguf_translate(model->runtime, &file, &translation, files, error),
                            error);
    }
    json_object_put(translation.config);
    gguf_close(&file);
    return status;
}

static fr_status read_folder(const fr_model *model, const char *folder, checkpoint *files,
                             fr_error *error) {
    const char *outer = folder ? folder : model->named_folder;
    size_t length = strlen(model->named_folder);
    bool is_inner =
        strncmp(model->folder, model->named_folder, length) == 0 && model->folder[length] == '/';
    FR_TRY(read_part(files, folder ? folder : model->folder,
                     folder && is_inner ? model->folder + length + 1 : "", NULL, error));
    if (files->files.count == 0) {
        return FR_FAIL(error, FR_NOT_FOUND,
                       "%s has no weights: there is no model.safetensors, pytorch_model.bin or "
                       "index of either",
                       outer);
    }
    json_object *modules = model->graph.pooling.modules;
    for (size_t i = 0; modules && i < json_object_array_length(modules); i += 2) {
        FR_TRY(read_part(files, outer,
                         json_object_get_string(json_object_array_get_idx(modules, i)),
                         json_object_get_string(json_object_array_get_idx(modules, i + 1)), error));
    }
    return FR_OK;
}

static fr_status read_parts(const fr_model *model, const char *path, checkpoint *files,
                            fr_error *error) {
    const char *named = path ? path : model->named_folder;
    path_kind kind;
    FR_TRY(path_kind_of(named, &kind, error));
    if (kind == PATH_ABSENT) {
        return FR_FAIL(error, FR_NOT_FOUND, "%s is not a folder or a GGUF file", named);
    }
    FR_TRY(kind == PATH_FILE ? read_gguf(model, named, files, error)
                             : read_folder(model, path, files, error));
    return model->drafter.folder
               ? checkpoint_attach(files, model->drafter.folder, DRAFTER_SCOPE ".", error)
               : FR_OK;
}

static fr_status replace_from(fr_model *model, const checkpoint *files, change_extent extent,
                              fr_error *error) {
    incoming *tensors = calloc(files->tensors.count + 1, sizeof *tensors);
    if (!tensors) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < files->tensors.count; i++) {
        tensors[i].stored = files->tensors.items[i];
    }
    name_list unused = {0};
    fr_status status =
        lifecycle_replace(model, tensors, files->tensors.count, &unused, extent, error);
    if (status == FR_OK && extent == CHECK_AND_CHANGE) {
        model->unused_tensors = unused;
    }
    free(tensors);
    return status;
}

/* What opening the checkpoint would refuse. */
static fr_status check_quantisation(fr_model *model, const char *folder, const checkpoint *files,
                                    fr_error *error) {
    FR_TRY(quantisation_check(folder ? folder : model->folder, &model->table, error));
    for (size_t i = 0; i < model->table.tensors.count; i++) {
        const tensor *each = &model->table.tensors.items[i];
        if (each->kind == TENSOR_WEIGHT && each->rows && !each->scales.kind) {
            FR_TRY(scales_check_beside(&model->table, files, i, error));
        }
    }
    return FR_OK;
}

fr_status model_reload(fr_model *model, const char *folder, change_extent extent, fr_error *error) {
    FR_TRY(model_check_loaded(model, error));
    FR_TRY(model_check_awake(model, FR_WAKE_WEIGHTS, error));
    checkpoint files = {0};
    fr_status status = read_parts(model, folder, &files, error);
    if (status == FR_OK) {
        status = check_quantisation(model, folder, &files, error);
    }
    if (status == FR_OK) {
        status = replace_from(model, &files, extent, error);
    }
    checkpoint_close(&files);
    return status;
}

fr_status fr_model_reload(fr_model *model, const char *path, fr_error *error) {
    return model_reload(model, path, CHECK_AND_CHANGE, error);
}
