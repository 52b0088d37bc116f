#include "machine.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINE_SIZE = 1024, MAX_CORES = 8192 };

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

/* Finds the first line that starts with the key, and returns the rest of it, or NULL. */
static char *read_field(const char *folder, const char *name, const char *key,
                        char line[LINE_SIZE]) {
    FILE *file = open_in(folder, name);
    if (!file) {
        return NULL;
    }
    char *rest = NULL;
    while (!rest && fgets(line, LINE_SIZE, file)) {
        rest = strncmp(line, key, strlen(key)) == 0 ? line + strlen(key) : NULL;
    }
    (void)fclose(file);
    return rest;
}

/* Negative if there is no such number, as when a limit reads "max" or -1. */
static long long read_number(const char *folder, const char *name, const char *key) {
    char line[LINE_SIZE];
    char *text = read_field(folder, name, key, line);
    char *end = text;
    long long number = text ? strtoll(text, &end, 10) : -1;
    return end == text ? -1 : number;
}

static bool lists(char *names, const char *wanted) {
    for (char *name = strsep(&names, ","); name; name = strsep(&names, ",")) {
        if (strcmp(name, wanted) == 0) {
            return true;
        }
    }
    return false;
}

typedef void cgroup_visitor(const char *folder, bool unified, void *result);

/* In a container the mount may start at any level, so folders that do not exist are expected. */
static void visit_ancestors(const char *root, const char *mount, char *path, cgroup_visitor *visit,
                            void *result) {
    for (char *end = path + strcspn(path, "\n"); end; end = strrchr(path, '/')) {
        *end = '\0';
        char folder[PATH_MAX];
        (void)snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, mount, path);
        visit(folder, *mount == '\0', result);
    }
}

/* Each line is "id:controllers:path", with no controllers for the unified hierarchy. */
static void visit_cgroups(const char *root, const char *controller, cgroup_visitor *visit,
                          void *result) {
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file) {
        return;
    }
    char line[LINE_SIZE];
    while (fgets(line, sizeof line, file)) {
        char *path = line;
        strsep(&path, ":");
        char *controllers = strsep(&path, ":");
        if (path && *controllers == '\0') {
            visit_ancestors(root, "", path, visit, result);
        } else if (path && lists(controllers, controller)) {
            visit_ancestors(root, controller, path, visit, result);
        }
    }
    (void)fclose(file);
}

static void limit_cores(const char *folder, bool unified, void *result) {
    long long quota = read_number(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", "");
    char line[LINE_SIZE];
    char *text = read_field(folder, unified ? "cpu.max" : "cpu.cfs_period_us", "", line);
    /* The period is the line's last word. */
    char *space = text ? strrchr(text, ' ') : NULL;
    long long period = text ? strtoll(space ? space : text, NULL, 10) : 0;
    int32_t *cores = result;
    if (quota > 0 && period > 0 && (quota - 1) / period < *cores) {
        *cores = (int32_t)((quota - 1) / period + 1);
    }
}

int32_t cpu_usable_cores(const char *root) {
    cpu_set_t mask[MAX_CORES / CPU_SETSIZE];
    long allowed = sched_getaffinity(0, sizeof mask, mask) == 0 ? CPU_COUNT_S(sizeof mask, mask)
                                                                : sysconf(_SC_NPROCESSORS_ONLN);
    int32_t cores = allowed > 1 ? (int32_t)allowed : 1;
    visit_cgroups(root, "cpu", limit_cores, &cores);
    return cores;
}

static uint64_t or_zero(long long number) { return number > 0 ? (uint64_t)number : 0; }

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void limit_memory(const char *folder, bool unified, void *result) {
    long long limit = read_number(folder, unified ? "memory.max" : "memory.limit_in_bytes", "");
    if (limit < 0) {
        return;
    }
    const char *usage = unified ? "memory.current" : "memory.usage_in_bytes";
    const char *active = unified ? "active_file " : "total_active_file ";
    const char *inactive = unified ? "inactive_file " : "total_inactive_file ";
    uint64_t used = or_zero(read_number(folder, usage, ""));
    used -= least(used, or_zero(read_number(folder, "memory.stat", active)) +
                            or_zero(read_number(folder, "memory.stat", inactive)));
    cpu_memory *memory = result;
    memory->total_bytes = least(memory->total_bytes, (uint64_t)limit);
    memory->free_bytes = least(memory->free_bytes, (uint64_t)limit - least((uint64_t)limit, used));
}

static uint64_t machine_bytes(const char *root, const char *key, int fallback_pages) {
    long long kibibytes = read_number(root, "proc/meminfo", key);
    return kibibytes >= 0 ? (uint64_t)kibibytes * 1024
                          : or_zero(sysconf(fallback_pages)) * or_zero(sysconf(_SC_PAGESIZE));
}

cpu_memory cpu_usable_memory(const char *root) {
    cpu_memory memory = {machine_bytes(root, "MemTotal:", _SC_PHYS_PAGES),
                         machine_bytes(root, "MemAvailable:", _SC_AVPHYS_PAGES)};
    visit_cgroups(root, "memory", limit_memory, &memory);
    return memory;
}

void cpu_model_name(const char *root, char *name, size_t size) {
    char line[LINE_SIZE];
    const char *text = read_field(root, "proc/cpuinfo", "model name", line);
    text = text ? text + strspn(text, " \t:") : "CPU";
    (void)snprintf(name, size, "%.*s", (int)strcspn(text, "\n"), text);
}
