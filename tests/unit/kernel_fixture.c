/* Which backends and settings the kernel tests run on. */
#include "kernel_rig.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* cmocka's set-up functions take no argument. */
static const frk_backend *current_backend;
static frk_settings current_settings;

int rig_set_up(void **state) {
    kernel_rig *rig = rig_zeroes(1, sizeof *rig);
    rig->backend = current_backend;
    rig->settings = current_settings;
    *state = rig;
    assert_ok(rig->backend->open(&rig->settings, &rig->device, &error));
    return 0;
}

int rig_tear_down(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){0});
    rig->backend->close(rig->device);
    free(rig);
    return 0;
}

void rig_use_threads(void **state, int32_t threads) {
    kernel_rig *rig = rig_start(state, (rig_limits){0});
    if (rig->backend->uses_host_memory) {
        rig->backend->close(rig->device);
        rig->settings.threads = threads;
        assert_ok(rig->backend->open(&rig->settings, &rig->device, &error));
    }
}

bool rig_promises_same_bits(const kernel_rig *rig) {
    return rig->backend == frk_cpu_backend() || rig->settings.exact;
}

fr_dtype rig_narrow_type(const kernel_rig *rig) {
    return rig->backend->narrows_activations ? rig->settings.compute : FR_FLOAT32;
}

static int run_group(const char *name, const struct CMUnitTest *tests, size_t count) {
    print_message("[ DEVICE   ] %s, %s\n", current_backend->name, name);
    return _cmocka_run_group_tests(name, tests, count, NULL, NULL) != 0;
}

static int run_on_cpu(const struct CMUnitTest *tests, size_t count, fr_dtype compute) {
    const char *const instruction_sets[] = {"portable",    "avx2",        "avx512",
                                            "avx512_vnni", "avx512_bf16", "amx"};
    /* In float32, the last three are the same as avx512. */
    size_t distinct = COUNT_OF(instruction_sets) - (compute == FR_FLOAT32 ? 3 : 0);
    current_backend = frk_cpu_backend();
    int failed = 0;
    for (size_t i = 0; i < distinct; i++) {
        current_settings =
            (frk_settings){.threads = 2, .cpu_isa = instruction_sets[i], .compute = compute};
        frk_device *device = NULL;
        fr_error error;
        fr_status status = current_backend->open(&current_settings, &device, &error);
        current_backend->close(device);
        if (status == FR_UNSUPPORTED && i > 0) {
            print_message("[  SKIPPED ] %s\n", error.message);
        } else {
            char name[32];
            (void)snprintf(name, sizeof name, "%s%s", instruction_sets[i],
                           compute == FR_BFLOAT16 ? " bfloat16" : "");
            failed |= run_group(name, tests, count);
        }
    }
    return failed;
}

static const frk_backend *load_cuda_backend(void) {
    char path[PATH_MAX] = {0};
    char *name = readlink("/proc/self/exe", path, sizeof path - 1) > 0 ? strrchr(path, '/') : path;
    (void)snprintf(name, sizeof path - (size_t)(name - path), "/../lib/libferrule-cuda.so");
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *symbol = library ? dlsym(library, "frk_cuda_backend") : NULL;
    if (!symbol) {
        print_error("%s\n", dlerror());
        return NULL;
    }
    const frk_backend *(*entry)(void);
    memcpy(&entry, &symbol, sizeof entry);
    return entry();
}

static int run_on_cuda(const struct CMUnitTest *tests, size_t count) {
    const char *const modes[] = {"float32",        "float32 exact",     "bfloat16",
                                 "bfloat16 exact", "bfloat16 portable", "bfloat16 exact portable"};
    current_backend = load_cuda_backend();
    int failed = !current_backend;
    for (size_t i = 0; i < COUNT_OF(modes) && current_backend; i++) {
        current_settings = (frk_settings){.cpu_isa = "auto",
                                          .compute = i < 2 ? FR_FLOAT32 : FR_BFLOAT16,
                                          .exact = i % 2 == 1,
                                          .portable_cuda = i >= 4};
        failed |= run_group(modes[i], tests, count);
    }
    return failed;
}

int rig_run_tests(const struct CMUnitTest *tests, size_t count) {
    const char *device = getenv("FERRULE_TEST_DEVICE");
    if (!device || *device == '\0' || strcmp(device, "cpu") == 0) {
        return run_on_cpu(tests, count, FR_FLOAT32);
    }
    if (strcmp(device, "cuda") == 0) {
        return run_on_cuda(tests, count);
    }
    print_error("FERRULE_TEST_DEVICE must be cpu or cuda\n");
    return 1;
}

int rig_run_product_tests(const struct CMUnitTest *tests, size_t count) {
    int failed = rig_run_tests(tests, count);
    return failed | (current_backend == frk_cpu_backend() && run_on_cpu(tests, count, FR_BFLOAT16));
}
