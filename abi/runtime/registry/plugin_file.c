/* Opening one plugin's shared library. */
#include "registry/registry.h"
#include "support/boundary.h"
#include "support/file.h"

#include <dlfcn.h>
#include <link.h>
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

static bool lies_within(const mapped_file *file, uint64_t offset, uint64_t size) {
    return offset <= file->size && size <= file->size - offset;
}

/* dlopen names the fault in a file that is no library, but dies of SIGBUS on one that was cut. */
static bool is_cut_short(const mapped_file *file) {
    ElfW(Ehdr) header;
    if (file->size < sizeof header || memcmp(file->data, ELFMAG, SELFMAG) != 0) {
        return false;
    }
    memcpy(&header, file->data, sizeof header);
    for (size_t i = 0; header.e_phentsize == sizeof(ElfW(Phdr)) && i < header.e_phnum; i++) {
        ElfW(Phdr) segment;
        if (!lies_within(file, header.e_phoff, (i + 1) * sizeof segment)) {
            return true;
        }
        memcpy(&segment, file->data + header.e_phoff + i * sizeof segment, sizeof segment);
        if (segment.p_type == PT_LOAD && !lies_within(file, segment.p_offset, segment.p_filesz)) {
            return true;
        }
    }
    return false;
}

static fr_status check_whole(const char *path, fr_error *error) {
    mapped_file file;
    fr_error cause;
    fr_status status = file_map(path, &file, &cause);
    if (status != FR_OK) {
        return FR_FAIL(error, status == FR_BAD_FILE ? FR_PLUGIN_ERROR : status, "%s",
                       cause.message);
    }
    bool cut = is_cut_short(&file);
    file_unmap(&file);
    return cut ? FR_FAIL(error, FR_PLUGIN_ERROR, "the plugin %s is truncated", path) : FR_OK;
}

static fr_status read_entry(plugin *loading, fr_error *error) {
    const char *path = loading->path;
    FR_TRY(check_whole(path, error));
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
    free(loaded->drafters.items);
    free(loaded->transforms.items);
    free(loaded->poolers.items);
    free(loaded->gguf_families.items);
    free(loaded->gguf_tokenizers.items);
}
