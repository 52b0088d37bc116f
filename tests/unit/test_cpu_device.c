/* How the CPU backend behaves towards its host: threads, signals, memory and limits. */
#include "backend.h"
#include "cpu/machine.h"
#include "cpu/pool.h"
#include "support/array.h"
#include "unit.h"

#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static frk_device *open_with_threads(int32_t threads) {
    frk_device *device = NULL;
    frk_settings settings = {.threads = threads, .cpu_isa = "auto"};
    assert_ok(frk_cpu_backend()->open(&settings, &device, &error));
    return device;
}

/* Counts the backend's threads that have a line of their status which starts as given. */
static int count_workers(const char *wanted) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *task; tasks && (task = readdir(tasks));) {
        char text[PATH_MAX];
        (void)snprintf(text, sizeof text, "/proc/self/task/%s/status", task->d_name);
        FILE *file = fopen(text, "re");
        if (file) {
            text[fread(text, 1, sizeof text - 1, file)] = '\0';
            count += strstr(text, "Name:\tferrule-cpu") && strstr(text, wanted);
            (void)fclose(file);
        }
    }
    assert_true(tasks && closedir(tasks) == 0);
    return count;
}

static void await_workers(const char *wanted, int count) {
    for (int waited = 0; waited < 20000 && count_workers(wanted) != count; waited++) {
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    assert_true(count_workers(wanted) == count);
}

static void workers_sleep_when_idle_and_end_on_close(void **state) {
    (void)state;
    frk_device *device = open_with_threads(5);
    assert_int_equal(count_workers(""), 4);
    await_workers("State:\tS", 4);
    frk_cpu_backend()->close(device);
    await_workers("", 0);
}

static void a_signal_is_never_delivered_to_a_worker(void **state) {
    (void)state;
    frk_device *device = open_with_threads(3);
    await_workers("State:\tS", 2);
    sigset_t signals;
    sigset_t previous;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &signals, &previous);
    assert_false(sigismember(&previous, SIGUSR1));
    /* On a thread that does not block it, this would end the process. */
    kill(getpid(), SIGUSR1);
    assert_int_equal(sigtimedwait(&signals, NULL, &(struct timespec){.tv_sec = 20}), SIGUSR1);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    frk_cpu_backend()->close(device);
}

static void a_forked_child_can_close(void **state) {
    (void)state;
    frk_device *device = open_with_threads(3);
    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        frk_cpu_backend()->close(device);
        _exit(0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    frk_cpu_backend()->close(device);
}

static void an_unknown_instruction_set_is_named(void **state) {
    (void)state;
    frk_device *device = NULL;
    assert_fails(frk_cpu_backend()->open(&(frk_settings){.cpu_isa = "mmx"}, &device, &error),
                 FR_INVALID_ARGUMENT, "\"mmx\"");
    assert_null(device);
}

static void default_threads_follow_the_affinity_mask(void **state) {
    (void)state;
    cpu_set_t previous;
    cpu_set_t one = {0};
    assert_int_equal(sched_getaffinity(0, sizeof previous, &previous), 0);
    CPU_SET((size_t)sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    frk_device *device = open_with_threads(0);
    assert_int_equal(sched_setaffinity(0, sizeof previous, &previous), 0);
    frk_device_info info;
    assert_ok(frk_cpu_backend()->describe(device, &info, &error));
    assert_int_equal(info.threads, 1);
    frk_cpu_backend()->close(device);
}

static void untouched_memory_is_not_resident(void **state) {
    (void)state;
    enum { BYTES = 1 << 28 };
    static unsigned char pages[BYTES / 4096];
    frk_device *device = open_with_threads(1);
    void *address = NULL;
    assert_ok(frk_cpu_backend()->allocate(device, BYTES, &address, &error));
    assert_ok(frk_cpu_backend()->upload(device, address, "x", 1, &error));
    assert_int_equal(mincore(address, BYTES, pages), 0);
    size_t resident = 0;
    for (size_t i = 0; i < sizeof pages; i++) {
        resident += pages[i] & 1;
    }
    assert_in_range(resident, 1, sizeof pages / 8);
    frk_cpu_backend()->release(device, address, BYTES);
    frk_cpu_backend()->close(device);
}

enum { MAX_ITEMS = 700 };

static void count_items(const void *context, cpu_share *share) {
    atomic_int *visits = (atomic_int *)context;
    do {
        for (size_t item = share->first; item < share->end; item++) {
            atomic_fetch_add(&visits[item], 1);
        }
    } while (cpu_share_next(share));
}

static void a_job_visits_each_item_once(void **state) {
    (void)state;
    const int32_t thread_counts[] = {1, 2, 3, 16};
    for (size_t t = 0; t < COUNT_OF(thread_counts); t++) {
        cpu_pool *pool = NULL;
        assert_ok(cpu_pool_create(thread_counts[t], &pool, &error));
        for (size_t items = 0; items < MAX_ITEMS; items++) {
            atomic_int visits[MAX_ITEMS] = {0};
            cpu_pool_run(pool, count_items, visits, items, 1);
            cpu_pool_run(pool, count_items, visits, items, 9);
            cpu_pool_run_each(pool, count_items, visits, items);
            for (size_t i = 0; i < MAX_ITEMS; i++) {
                assert_int_equal(visits[i], i < items ? 3 : 0);
            }
        }
        cpu_pool_destroy(pool);
    }
}

static void write_file(const char *root, const char *name, const char *text) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = strchr(path + strlen(root), '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int make_root(void **state) {
    char *root = strdup("/tmp/ferrule-machine-XXXXXX");
    *state = root;
    if (!root || !mkdtemp(root)) {
        return -1;
    }
    write_file(root, "proc/meminfo", "MemTotal:  9000 kB\nMemFree: 1 kB\nMemAvailable: 8000 kB\n");
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status;
    (void)kind;
    (void)walk;
    return remove(path);
}

static int remove_root(void **state) {
    int result = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static void expect_limits(const char *root, int32_t cores, uint64_t total, uint64_t available) {
    assert_int_equal(cpu_usable_cores(root), cores);
    assert_int_equal(cpu_usable_memory(root).total_bytes, total);
    assert_int_equal(cpu_usable_memory(root).free_bytes, available);
}

static void limits_come_from_any_enclosing_unified_cgroup(void **state) {
    const char *root = *state;
    int32_t cores = cpu_usable_cores(root);
    write_file(root, "proc/self/cgroup", "0::/pod/app\n");
    write_file(root, "sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
    write_file(root, "sys/fs/cgroup/pod/app/memory.max", "max\n");
    expect_limits(root, cores, 9216000, 8192000);

    write_file(root, "sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
    write_file(root, "sys/fs/cgroup/pod/memory.max", "5000\n");
    write_file(root, "sys/fs/cgroup/pod/memory.current", "4000\n");
    write_file(root, "sys/fs/cgroup/pod/memory.stat", "inactive_file 300\nactive_file 20\n");
    expect_limits(root, cores < 2 ? cores : 2, 5000, 1320);

    write_file(root, "sys/fs/cgroup/cpu.max", "50000 100000\n");
    write_file(root, "sys/fs/cgroup/pod/memory.current", "6000\n");
    expect_limits(root, 1, 5000, 0);
}

/* As in a container, where the mount starts at the process's own cgroup. */
static void limits_come_from_legacy_cgroups(void **state) {
    const char *root = *state;
    int32_t cores = cpu_usable_cores(root);
    write_file(root, "proc/self/cgroup", "4:memory:/box/1\n3:cpuset:/\n2:cpu,cpuacct:/box/1\n");
    write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    write_file(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    expect_limits(root, cores, 9216000, 8192000);

    write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
    write_file(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
    write_file(root, "sys/fs/cgroup/memory/memory.usage_in_bytes", "2000\n");
    write_file(root, "sys/fs/cgroup/memory/memory.stat",
               "inactive_file 1\ntotal_inactive_file 50\n");
    expect_limits(root, 1, 7000, 5050);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workers_sleep_when_idle_and_end_on_close),
        cmocka_unit_test(a_signal_is_never_delivered_to_a_worker),
        cmocka_unit_test(a_forked_child_can_close),
        cmocka_unit_test(an_unknown_instruction_set_is_named),
        cmocka_unit_test(default_threads_follow_the_affinity_mask),
        cmocka_unit_test(untouched_memory_is_not_resident),
        cmocka_unit_test(a_job_visits_each_item_once),
        cmocka_unit_test_setup_teardown(limits_come_from_any_enclosing_unified_cgroup, make_root,
                                        remove_root),
        cmocka_unit_test_setup_teardown(limits_come_from_legacy_cgroups, make_root, remove_root),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
