#include "gguf/file.h"

#include <libgen.h>
#include <stdlib.h>

/* The file's own link is not followed: in the hub's cache, the other parts lie beside the link. */
static fr_status make_absolute(const char *path, char **absolute, fr_error *error) {
    char *copy = strdup(path);
    char *folder = NULL;
    fr_status status = copy ? path_resolve(dirname(copy), &folder, error) : FR_FAIL_MEMORY(error);
    const char *slash = strrchr(path, '/');
    if (status == FR_OK && !(*absolute = path_join(folder, slash ? slash + 1 : path))) {
        status = FR_FAIL_MEMORY(error);
    }
    free(copy);
    free(folder);
    return status;
}

static fr_status read_keys(gguf_file *file, fr_error *error) {
    FR_TRY(checkpoint_refuse_lfs_pointer("it", file->mapped, error));
    FR_TRY(gguf_header_read(file->mapped, &file->header, error));
    int64_t part = 0;
    FR_TRY(gguf_integer(&file->header, "split.no", UINT16_MAX, &part, error));
    if (part > 0) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "it is part %d of a split model; name the first part", (int)part + 1);
    }
    FR_TRY(gguf_text(&file->header, "general.architecture", &file->architecture, error));
    const char *type = "model";
    FR_TRY(gguf_text(&file->header, "general.type", &type, error));
    if (strcmp(type, "model") != 0) {
        return FR_FAIL(error, FR_UNSUPPORTED, "its general.type is \"%.100s\", not \"model\"",
                       type);
    }
    return file->architecture ? FR_OK
                              : FR_FAIL(error, FR_BAD_FILE, "it has no general.architecture");
}

fr_status gguf_open(const char *path, gguf_file *file, fr_error *error) {
    *file = (gguf_file){0};
    FR_TRY(file_map(path, &file->mapped, error));
    FR_TRY(make_absolute(path, &file->path, error));
    return blame_file(path, read_keys(file, error), error);
}

void gguf_close(gguf_file *file) {
    gguf_header_release(&file->header);
    file_unmap(&file->mapped);
    free(file->path);
    *file = (gguf_file){0};
}

fr_status gguf_find_hook(const fr_runtime *runtime, const gguf_file *file,
                         const fr_gguf_hook **hook, fr_error *error) {
    name_list known = {0};
    for (size_t p = 0; p < runtime->plugins.count; p++) {
        const plugin *owner = &runtime->plugins.items[p];
        for (size_t i = 0; i < owner->gguf_families.count; i++) {
            *hook = &owner->gguf_families.items[i];
            if (strcmp((*hook)->architecture, file->architecture) == 0) {
                return FR_OK;
            }
            name_list_add(&known, (*hook)->architecture);
        }
    }
    return FR_FAIL(error, FR_UNSUPPORTED,
                   "unknown architecture: no plugin reads \"%.100s\" from GGUF. The known ones "
                   "are: %s",
                   file->architecture, known.count ? known.text : "none");
}
