#include "device.h"
#include "machine.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

int32_t frk_usable_cores(void) { return cpu_usable_cores(""); }

static fr_status open_device(const frk_settings *settings, frk_device **device, fr_error *error) {
    frk_device opened = {.threads = settings->threads > 0 ? settings->threads : frk_usable_cores()};
    opened.rounds_inputs = settings->compute == FR_BFLOAT16;
    FR_TRY(cpu_choose_isa(settings->cpu_isa, settings->compute, &opened.isa, error));
    FR_TRY(cpu_pool_create(opened.threads, &opened.pool, error));
    frk_device *kept = malloc(sizeof *kept);
    if (!kept) {
        cpu_pool_destroy(opened.pool);
        return FR_FAIL_MEMORY(error);
    }
    *kept = opened;
    *device = kept;
    return FR_OK;
}

static void close_device(frk_device *device) {
    if (device) {
        cpu_pool_destroy(device->pool);
        free(device);
    }
}

static fr_status describe(frk_device *device, frk_device_info *info, fr_error *error) {
    (void)error;
    cpu_memory memory = cpu_usable_memory("");
    *info = (frk_device_info){
        .threads = device->threads,
        .total_bytes = memory.total_bytes,
        .free_bytes = memory.free_bytes,
    };
    cpu_model_name("", info->name, sizeof info->name);
    (void)snprintf(info->kernels, sizeof info->kernels, "%s", device->isa->name);
    return FR_OK;
}

/* Work is done by the time that it has been submitted. */
static fr_status wait_for_slot(frk_device *device, int32_t slot, fr_error *error) {
    (void)device;
    (void)slot;
    (void)error;
    return FR_OK;
}

const frk_backend *frk_cpu_backend(void) {
    static const frk_backend backend = {
        .name = "cpu",
        .build = FERRULE_VERSION,
        .uses_host_memory = true,
        .narrows_activations = false,
        .row_bytes = frk_row_bytes,
        .open = open_device,
        .close = close_device,
        .describe = describe,
        .measure_bandwidth = cpu_measure_bandwidth,
        .allocate = cpu_allocate,
        .release = cpu_release,
        .decommit = cpu_decommit,
        .commit = cpu_commit,
        .allocate_shared = cpu_allocate,
        .release_shared = cpu_release,
        .upload = cpu_copy,
        .upload_plane = cpu_copy_plane,
        .download = cpu_copy,
        .copy = cpu_copy,
        .convert = cpu_convert,
        .fill_random = cpu_fill_random,
        .workspace_bytes = cpu_workspace_bytes,
        .prepare = cpu_prepare,
        .reset_workspace = cpu_reset_workspace,
        .warm_up = cpu_warm_up,
        .forward = cpu_forward,
        .sample = cpu_sample,
        .wait = wait_for_slot,
    };
    return &backend;
}
