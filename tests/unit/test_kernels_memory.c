#include "kernel_programs.h"

#include <stdlib.h>

static void copies_stay_in_their_range(void **state) {
    enum { BYTES = 10000 };
    kernel_rig *rig = rig_start(state, (rig_limits){0});
    char *data = rig_allocate(rig, BYTES);
    char *expected = rig_host(rig, data);
    rig_fill(rig, data, FR_FLOAT32, BYTES / sizeof(float), 1.0F);
    rig_upload(rig);
    assert_int_equal((uintptr_t)rig->buffers[0].device % 4096, 0);

    assert_ok(rig->backend->copy(rig->device, data + 5001, data + 3, 4097, &error));
    memcpy(expected + 5001, expected + 3, 4097);
    char found[BYTES];
    assert_ok(rig->backend->download(rig->device, found, data, BYTES, &error));
    assert_memory_equal(found, expected, BYTES);
}

static void random_weights_follow_their_formula(void **state) {
    enum { COUNT = 100003, SEED = 99 };
    for (size_t t = 0; t < COUNT_OF(stored_types); t++) {
        kernel_rig *rig = rig_start(state, (rig_limits){0});
        fr_dtype type = stored_types[t];
        void *data = rig_allocate(rig, COUNT * frk_type_size(type));
        rig_upload(rig);
        assert_ok(
            rig->backend->fill_random(rig->device, data, type, COUNT, SEED, 1.0F, 0.25F, &error));
        void *expected = rig_host(rig, data);
        for (size_t i = 0; i < COUNT; i++) {
            frk_store(expected, type, i, 1.0F + 0.25F * frk_random_weight(SEED, i));
        }
        const rig_buffer *buffer = &rig->buffers[0];
        void *found = rig_zeroes(buffer->bytes, 1);
        assert_ok(
            rig->backend->download(rig->device, found, buffer->device, buffer->bytes, &error));
        assert_memory_equal(found, buffer->host, buffer->bytes);
        free(found);
    }
}

static void an_impossible_allocation_is_refused(void **state) {
    kernel_rig *rig = *state;
    void *address = NULL;
    assert_fails(rig->backend->allocate(rig->device, (size_t)1 << 60, &address, &error),
                 FR_OUT_OF_MEMORY, "memory");
    assert_null(address);
    assert_non_null(rig_allocate(rig, 4096));
}

static void the_device_describes_itself(void **state) {
    kernel_rig *rig = *state;
    frk_device_info info;
    assert_ok(rig->backend->describe(rig->device, &info, &error));
    assert_string_equal(rig->backend->build, FERRULE_VERSION);
    assert_true(strlen(info.name) > 0);
    assert_in_range(info.free_bytes, 1, info.total_bytes);
    if (rig->backend == frk_cpu_backend()) {
        assert_string_equal(info.kernels, rig->settings.cpu_isa);
        assert_int_equal(info.threads, rig->settings.threads);
    }
}

/* Only that it is physically possible, as it would not be if the reads were optimised away. */
static void bandwidth_is_measured(void **state) {
    kernel_rig *rig = *state;
    double bytes_per_second = 0;
    assert_ok(rig->backend->measure_bandwidth(rig->device, &bytes_per_second, &error));
    assert_true(bytes_per_second > 0);
    assert_true(bytes_per_second < (rig->backend->uses_host_memory ? 1e12 : 1e14));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(copies_stay_in_their_range),
        rig_test(random_weights_follow_their_formula),
        rig_test(an_impossible_allocation_is_refused),
        rig_test(the_device_describes_itself),
        rig_test(bandwidth_is_measured),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
