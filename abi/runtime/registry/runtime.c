/* Creating a runtime: finding its plugins. */
#include "registry/registry.h"
#include "support/boundary.h"
#include "support/file.h"
#include "support/options.h"

#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

uint32_t fr_abi_version(void) { return FR_ABI_VERSION; }

static fr_status add_resolved_file(fr_runtime *runtime, const char *path, fr_error *error) {
    for (size_t i = 0; i < runtime->plugins.count; i++) {
        if (strcmp(runtime->plugins.items[i].path, path) == 0) {
            return FR_OK;
        }
    }
    if (!ARRAY_RESERVE(&runtime->plugins, 1)) {
        return FR_FAIL_MEMORY(error);
    }
    FR_TRY(plugin_load(path, &runtime->plugins.items[runtime->plugins.count], error));
    runtime->plugins.count++;
    return FR_OK;
}

static fr_status add_file(fr_runtime *runtime, const char *path, fr_error *error) {
    /* An absolute path keeps dlopen from searching the system's folders. */
    char *resolved;
    fr_status status = path_resolve(path, &resolved, error);
    if (status == FR_NOT_FOUND) {
        return FR_FAIL(error, status, "there is no plugin at %s", path);
    }
    FR_TRY(status);
    status = add_resolved_file(runtime, resolved, error);
    free(resolved);
    return status;
}

static fr_status add_or_skip(fr_runtime *runtime, const char *folder, const char *name,
                             fr_error *error) {
    fr_error cause;
    char *path = path_join(folder, name);
    fr_status status = path ? add_file(runtime, path, &cause) : FR_OUT_OF_MEMORY;
    if (status != FR_OK && status != FR_OUT_OF_MEMORY) {
        char *reason = strdup(cause.message);
        if (reason && ARRAY_PUSH(&runtime->skipped, (skipped_file){path, reason})) {
            return FR_OK;
        }
        free(reason);
    }
    free(path);
    return status == FR_OK ? FR_OK : FR_FAIL_MEMORY(error);
}

static int is_library(const struct dirent *entry) {
    const char *extension = strrchr(entry->d_name, '.');
    return entry->d_name[0] != '.' && extension && strcmp(extension, ".so") == 0;
}

/* Not alphasort, whose order, and so the plugins' precedence, depends on the locale. */
static int by_bytes(const struct dirent **left, const struct dirent **right) {
    return strcmp((*left)->d_name, (*right)->d_name);
}

static fr_status add_folder(fr_runtime *runtime, const char *folder, fr_error *error) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_library, by_bytes);
    if (count < 0) {
        return path_fail(folder, error);
    }
    fr_status status = FR_OK;
    for (int i = 0; i < count; i++) {
        if (status == FR_OK) {
            status = add_or_skip(runtime, folder, entries[i]->d_name, error);
        }
        free(entries[i]);
    }
    free(entries);
    return status;
}

static fr_status add_path(fr_runtime *runtime, const char *path, fr_error *error) {
    path_kind kind;
    FR_TRY(path_kind_of(path, &kind, error));
    return kind == PATH_FOLDER ? add_folder(runtime, path, error) : add_file(runtime, path, error);
}

static fr_status add_from_options(fr_runtime *runtime, const fr_buffer *options, fr_error *error) {
    options_reader reader;
    options_start(&reader, options, error);
    json_object *paths = options_list(&reader, "plugins");
    for (size_t i = 0; paths && reader.status == FR_OK && i < json_object_array_length(paths);
         i++) {
        json_object *path = json_object_array_get_idx(paths, i);
        if (json_object_is_type(path, json_type_string)) {
            reader.status = add_path(runtime, json_object_get_string(path), error);
        } else {
            options_reject(&reader, "plugins", "a list of paths");
        }
    }
    return options_finish(&reader);
}

static fr_status add_from_environment(fr_runtime *runtime, fr_error *error) {
    const char *variable = secure_getenv("FERRULE_PLUGIN_PATH");
    char *paths = strdup(variable ? variable : "");
    if (!paths) {
        return FR_FAIL_MEMORY(error);
    }
    fr_status status = FR_OK;
    char *rest = NULL;
    for (char *path = strtok_r(paths, ":", &rest); path && status == FR_OK;
         path = strtok_r(NULL, ":", &rest)) {
        status = add_path(runtime, path, error);
    }
    free(paths);
    return status;
}

static fr_status add_bundled(fr_runtime *runtime, fr_error *error) {
    char *folder = path_join(runtime->library_folder, BUNDLED_PLUGINS);
    if (!folder) {
        return FR_FAIL_MEMORY(error);
    }
    path_kind kind;
    fr_status status = path_kind_of(folder, &kind, error);
    if (kind == PATH_FOLDER) {
        status = add_folder(runtime, folder, error);
    }
    free(folder);
    return status;
}

/* This code's folder is PREFIX/lib in the shared library, and PREFIX/bin in a program that links
 * it statically. Either way the rest lies in PREFIX/lib. */
static fr_status find_library_folder(fr_runtime *runtime, fr_error *error) {
    static const char anchor = 0;
    Dl_info info;
    struct link_map *object = NULL;
    char *path = NULL;
    char origin[PATH_MAX];
    if (dladdr1(&anchor, &info, (void **)&object, RTLD_DL_LINKMAP) && !object->l_name[0]) {
        FR_TRY(path_resolve("/proc/self/exe", &path, error));
    } else if (object && dlinfo(object, RTLD_DI_ORIGIN, origin) == 0) {
        /* The name may be relative to a folder that the host has since left; the origin is not. */
        char *file = path_join(origin, basename(object->l_name));
        fr_status status = file ? path_resolve(file, &path, error) : FR_FAIL_MEMORY(error);
        free(file);
        FR_TRY(status);
    }
    if (!path) {
        return FR_FAIL(error, FR_NOT_FOUND, "cannot tell which folder libferrule was loaded from");
    }
    *strrchr(path, '/') = '\0';
    char *folder = strrchr(path, '/');
    if (folder && strcmp(folder, "/bin") == 0) {
        memcpy(folder, "/lib", sizeof "/lib");
    }
    runtime->library_folder = path;
    return FR_OK;
}

static fr_status find_plugins(fr_runtime *runtime, const fr_buffer *options, fr_error *error) {
    FR_TRY(find_library_folder(runtime, error));
    FR_TRY(add_from_options(runtime, options, error));
    FR_TRY(add_from_environment(runtime, error));
    return add_bundled(runtime, error);
}

fr_status fr_runtime_create(uint32_t abi_version, const fr_buffer *options, fr_runtime **runtime,
                            fr_error *error) {
    REQUIRE_ARGUMENT(runtime, error);
    FR_TRY(check_abi_version(abi_version, "the host program", error));
    fr_runtime *created = calloc(1, sizeof *created);
    if (!created) {
        return FR_FAIL_MEMORY(error);
    }
    atomic_init(&created->references, 1);
    fr_status status = find_plugins(created, options, error);
    if (status == FR_OK) {
        *runtime = created;
    } else {
        fr_runtime_destroy(created);
    }
    return status;
}

fr_runtime *runtime_retain(fr_runtime *runtime) {
    atomic_fetch_add(&runtime->references, 1);
    return runtime;
}

void fr_runtime_destroy(fr_runtime *runtime) {
    if (!runtime || atomic_fetch_sub(&runtime->references, 1) > 1) {
        return;
    }
    for (size_t i = 0; i < runtime->plugins.count; i++) {
        plugin_release(&runtime->plugins.items[i]);
    }
    for (size_t i = 0; i < runtime->skipped.count; i++) {
        free(runtime->skipped.items[i].path);
        free(runtime->skipped.items[i].reason);
    }
    free(runtime->plugins.items);
    free(runtime->skipped.items);
    free(runtime->library_folder);
    free(runtime);
}
