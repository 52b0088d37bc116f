/* The file's symbols, its ABI version, and that the model uses it. */
#include "validate/checks.h"
#include "validate/linkage.h"

#include <stdlib.h>
#include <string.h>

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_entry(const char *symbol) { return strcmp(symbol, "fr_plugin_entry") == 0; }

/* Some linkers add these to every library. */
static bool is_stray_export(const char *symbol) {
    static const char *const markers[] = {"_init", "_fini", "_end", "_edata", "__bss_start"};
    for (size_t i = 0; i < sizeof markers / sizeof *markers; i++) {
        if (strcmp(symbol, markers[i]) == 0) {
            return false;
        }
    }
    return !is_entry(symbol);
}

static bool is_our_symbol(const char *symbol) {
    return starts_with(symbol, "fr_") || starts_with(symbol, "frk_");
}

static bool is_our_library(const char *path) { return starts_with(basename(path), "libferrule"); }

typedef struct matches {
    size_t count;
    char text[512]; /* the first few */
} matches;

static matches find_matches(const json_object *names, bool (*wanted)(const char *)) {
    enum { SHOWN = 5 };
    matches found = {0};
    for (size_t i = 0; i < tree_length(names); i++) {
        const char *name = tree_text_at(names, i);
        size_t used = strlen(found.text);
        if (wanted(name) && found.count++ <= SHOWN) {
            (void)snprintf(found.text + used, sizeof found.text - used, "%s%.80s", used ? ", " : "",
                           found.count > SHOWN ? "..." : name);
        }
    }
    return found;
}

/* This program has libferrule's symbols in its global scope, so loading alone would hide these. */
static fr_status judge_linkage(const linkage *found, outcome *out) {
    static const char host_api[] =
        "The plugin calls the host API, or was linked like a host. Include only <ferrule/plugin.h> "
        "and its kit, and link nothing of Ferrule's: Python and Triton do not share its symbols.";
    if (find_matches(found->exports, is_entry).count == 0) {
        return outcome_fail(out, "FR_PLUGIN is missing, or a version script hides it.",
                            "it does not export fr_plugin_entry");
    }
    matches faults = find_matches(found->libraries, is_our_library);
    if (faults.count) {
        return outcome_fail(out, host_api, "it links to %s", faults.text);
    }
    faults = find_matches(found->imports, is_our_symbol);
    if (faults.count) {
        return outcome_fail(out, host_api, "it leaves symbols of Ferrule's undefined: %s",
                            faults.text);
    }
    faults = find_matches(found->exports, is_stray_export);
    if (faults.count) {
        return outcome_fail(out,
                            "It was built without -fvisibility=hidden, or with a static library "
                            "and no -Wl,--exclude-libs,ALL. A symbol of the same name in the host "
                            "would silently replace the plugin's own.",
                            "it exports %zu more than fr_plugin_entry: %s", faults.count,
                            faults.text);
    }
    return FR_OK;
}

static fr_status summarise(rig *self, const json_object *plugin) {
    const json_object *model = self->opened.description;
    bool serves = strcmp(tree_text(model, "plugin_path"), self->tested->plugin) == 0;
    const char *role = subject_drafts(self->tested, model) ? "drafts for" : "has a layer in";
    role = subject_pools(self->tested, model) ? "pools" : role;
    json_object *unused = list_layers(plugin, model, false);
    char *names = tree_join(unused);
    bool any_unused = tree_length(unused) > 0;
    fr_status status = CHECK_PASSED(
        self, "%s %s has one export, needs ABI %s, and %s the model%s%s", tree_text(plugin, "name"),
        tree_text(plugin, "version"), tree_text(plugin, "abi"), serves ? "runs" : role,
        any_unused ? "; layers that no check reaches: " : "", any_unused ? names : "");
    free(names);
    json_object_put(unused);
    return status;
}

fr_status check_exports(rig *self) {
    outcome *out = self->out;
    outcome_announce(out, "reading the plugin's symbols");
    linkage found;
    fr_status status = linkage_read(self->tested->plugin, &found, &out->result);
    if (status == FR_OK) {
        status = judge_linkage(&found, out);
    }
    linkage_release(&found);
    FR_TRY(status);

    outcome_announce(out, "loading the plugins");
    json_object *plugin = NULL;
    FR_TRY(subject_describe_plugin(self->tested, &plugin, &out->result));
    status = subject_open(self->tested, &self->opened, out);
    if (status == FR_OK) {
        status = summarise(self, plugin);
    }
    json_object_put(plugin);
    return status;
}
