#include "isa.h"

#include <ferrule/kit/error.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The built-ins also check that the operating system saves the registers. Not every compiler's
 * knows F16C. */
static const cpu_isa *find_avx2(void) {
    unsigned int eax = 0;
    unsigned int ebx = 0;
    unsigned int ecx = 0;
    unsigned int edx = 0;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    bool usable = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    return usable ? &cpu_isa_avx2 : NULL;
}

static const cpu_isa *find_avx512(void) {
    bool usable = find_avx2() && __builtin_cpu_supports("avx512f") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
    return usable ? &cpu_isa_avx512 : NULL;
}

static const cpu_isa *find_vnni(void) {
    return find_avx512() && __builtin_cpu_supports("avx512vnni") ? &cpu_isa_avx512_vnni : NULL;
}

static const cpu_isa *find_bf16(void) {
    return find_vnni() && __builtin_cpu_supports("avx512bf16") ? &cpu_isa_avx512_bf16 : NULL;
}

/* Linux must allow the process its registers, which it does unless a signal stack is too small. */
static const cpu_isa *request_amx(void) {
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned int words[4] = {0};
    bool present = find_bf16() &&
                   __get_cpuid_count(7, 0, &words[0], &words[1], &words[2], &words[3]) &&
                   (words[3] & AMX_BF16) && (words[3] & AMX_TILE);
    bool usable = present && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
    return usable ? &cpu_isa_amx : NULL;
}

/* AMD multiplies pairs of bfloat16 as fast as single floats. Elsewhere the gain is unproven,
 * and it rounds more. */
static bool gains_by_bf16(void) { return __builtin_cpu_is("amd"); }
#else
static const cpu_isa *find_avx2(void) { return NULL; }
static const cpu_isa *find_avx512(void) { return NULL; }
static const cpu_isa *find_vnni(void) { return NULL; }
static const cpu_isa *find_bf16(void) { return NULL; }
static const cpu_isa *request_amx(void) { return NULL; }
static bool gains_by_bf16(void) { return false; }
#endif

static const cpu_isa *find_portable(void) { return &cpu_isa_portable; }

fr_status cpu_choose_isa(const char *name, fr_dtype compute, const cpu_isa **isa, fr_error *error) {
    const struct {
        const char *name;
        const cpu_isa *(*find)(void);
        bool only_by_name;
    } widest_first[] = {{"amx", request_amx, compute != FR_BFLOAT16},
                        {"avx512_bf16", find_bf16, !gains_by_bf16()},
                        {"avx512_vnni", find_vnni},
                        {"avx512", find_avx512},
                        {"avx2", find_avx2},
                        {"portable", find_portable}};
    bool any = !name || strcmp(name, "auto") == 0;
    for (size_t i = 0; i < sizeof widest_first / sizeof *widest_first; i++) {
        if (any ? widest_first[i].only_by_name : strcmp(name, widest_first[i].name) != 0) {
            continue;
        }
        *isa = widest_first[i].find();
        if (!*isa && any) {
            continue;
        }
        if (!*isa) {
            return FR_FAIL(error, FR_UNSUPPORTED,
                           "cpu_isa is %s, which this processor lacks or the system withholds",
                           name);
        }
        return FR_OK;
    }
    return FR_FAIL(error, FR_INVALID_ARGUMENT,
                   "cpu_isa is \"%s\", but must be auto, portable, avx2, avx512, avx512_vnni, "
                   "avx512_bf16 or amx",
                   name);
}
