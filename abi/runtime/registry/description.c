/* fr_runtime_describe. */
#include "registry/registry.h"
#include "support/boundary.h"

#include <limits.h>
#include <string.h>

static void report_abi(report *out, uint32_t version) {
    char text[16];
    (void)snprintf(text, sizeof text, "%u.%u", version >> 16, version & 0xFFFF);
    report_string(out, "abi", text);
}

static void report_paths(report *out, const char *library_folder) {
    char path[PATH_MAX + sizeof BUNDLED_PLUGINS];
    const char *last_slash = strrchr(library_folder, '/');
    report_open_map(out, "paths");
    (void)snprintf(path, sizeof path, "%.*s/include",
                   last_slash ? (int)(last_slash - library_folder) : 0, library_folder);
    report_string(out, "include", path);
    report_string(out, "lib", library_folder);
    (void)snprintf(path, sizeof path, "%s/" BUNDLED_PLUGINS, library_folder);
    report_string(out, "plugins", path);
    report_close(out);
}

static void report_layer(report *out, const registered_layer *layer) {
    report_open_map(out, NULL);
    report_string(out, "name", layer->name);
    report_open_list(out, "devices");
    if (layer->layer.cpu) {
        report_string(out, NULL, "cpu");
    }
    if (layer->layer.cuda) {
        report_string(out, NULL, "cuda");
    }
    report_close(out);
    report_close(out);
}

static void report_plugin(report *out, const plugin *each) {
    report_open_map(out, NULL);
    report_string(out, "name", each->entry.name);
    report_string(out, "version", each->entry.version);
    report_abi(out, each->entry.abi_version);
    report_string(out, "path", each->path);
    report_open_list(out, "layers");
    for (size_t i = 0; i < each->layers.count; i++) {
        report_layer(out, &each->layers.items[i]);
    }
    report_close(out);
    report_open_list(out, "drafters");
    for (size_t i = 0; i < each->drafters.count; i++) {
        report_string(out, NULL, each->drafters.items[i].name);
    }
    report_close(out);
    report_open_list(out, "transforms");
    for (size_t i = 0; i < each->transforms.count; i++) {
        report_string(out, NULL, each->transforms.items[i].name);
    }
    report_close(out);
    report_open_list(out, "poolers");
    for (size_t i = 0; i < each->poolers.count; i++) {
        report_string(out, NULL, each->poolers.items[i].name);
    }
    report_close(out);
    report_open_list(out, "gguf_architectures");
    for (size_t i = 0; i < each->gguf_families.count; i++) {
        report_string(out, NULL, each->gguf_families.items[i].architecture);
    }
    report_close(out);
    report_open_list(out, "gguf_tokenizers");
    for (size_t i = 0; i < each->gguf_tokenizers.count; i++) {
        const fr_gguf_tokenizer_hook *hook = &each->gguf_tokenizers.items[i];
        const char *narrowest = hook->pre ? hook->pre : hook->architecture;
        report_string(out, NULL, narrowest ? narrowest : hook->model);
    }
    report_close(out);
    report_open_list(out, "architectures");
    for (size_t i = 0; i < each->architectures.count; i++) {
        const architecture *offered = &each->architectures.items[i];
        report_open_map(out, NULL);
        report_string(out, "model_type", offered->model_type);
        report_string(out, "class", offered->class_name[0] ? offered->class_name : NULL);
        report_capabilities(out, &offered->hooks);
        report_close(out);
    }
    report_close(out);
    report_close(out);
}

fr_status fr_runtime_describe(const fr_runtime *runtime, fr_buffer *description, fr_error *error) {
    REQUIRE_ARGUMENT(runtime, error);
    REQUIRE_ARGUMENT(description, error);
    report out;
    report_start(&out);
    report_string(&out, "version", FERRULE_VERSION);
    report_abi(&out, FR_ABI_VERSION);
    report_paths(&out, runtime->library_folder);
    report_capabilities(&out, NULL);
    report_open_list(&out, "plugins");
    for (size_t i = 0; i < runtime->plugins.count; i++) {
        report_plugin(&out, &runtime->plugins.items[i]);
    }
    report_close(&out);
    report_open_list(&out, "skipped");
    for (size_t i = 0; i < runtime->skipped.count; i++) {
        report_open_map(&out, NULL);
        report_string(&out, "path", runtime->skipped.items[i].path);
        report_string(&out, "reason", runtime->skipped.items[i].reason);
        report_close(&out);
    }
    report_close(&out);
    return report_finish(&out, description, error);
}
