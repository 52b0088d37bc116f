/* Opening one plugin's shared library. */
#include "registry/registry.h"
#include "support/boundary.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

fr_status check_abi_version(uint32_t needed, const char *who, fr_error *error) {
    uint32_t major = needed >> 16;
    uint32_t minor = needed & 0xFFFF;
    if (major != FR_ABI_MAJOR || minor > FR_ABI_MINOR) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%s needs ABI %u.%u, but this runtime has ABI %d.%d",
                       who, major, minor, FR_ABI_MAJOR, FR_ABI_MINOR);
    }
    return FR_OK;
}

static fr_status read_entry(plugin *loading, fr_error *error) {
    const char *path = loading->path;
    /* Never unloaded: threads, destructors and CUDA module hooks can outlive its use. */
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "%s is not a plugin that can be loaded: %s", path,
                       dlerror());
    }
    const fr_plugin *(*entry_function)(void);
    void *symbol = dlsym(library, "fr_plugin_entry");
    memcpy(&entry_function, &symbol, sizeof symbol);
    dlclose(library);
    if (!symbol) {
        return FR_FAIL(error, FR_PLUGIN_ERROR,
                       "%s is not a Ferrule plugin: it does not export fr_plugin_entry", path);
    }
    fr_plugin *entry = &loading->entry;
    if (import_struct(entry, sizeof *entry, entry_function(), "fr_plugin", NULL) != FR_OK) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "%s: fr_plugin_entry returned no fr_plugin", path);
    }
    FR_TRY(check_abi_version(entry->abi_version, path, error));
    if (!entry->name || !entry->version || !entry->register_all) {
        return FR_FAIL(error, FR_PLUGIN_ERROR,
                       "%s: its fr_plugin lacks a name, a version or register_all", path);
    }
    return FR_OK;
}

fr_status plugin_load(const char *path, plugin *loaded, fr_error *error) {
    *loaded = (plugin){.path = strdup(path)};
    fr_status status = loaded->path ? read_entry(loaded, error) : FR_FAIL_MEMORY(error);
    if (status == FR_OK) {
        status = plugin_register(loaded, error);
    }
    if (status != FR_OK) {
        plugin_release(loaded);
    }
    return status;
}

void plugin_release(plugin *loaded) {
    free(loaded->path);
    free(loaded->architectures.items);
    free(loaded->layers.items);
}
