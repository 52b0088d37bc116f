#include "isa.h"

#include <ferrule/kit/error.h>

#ifdef __x86_64__
#include <cpuid.h>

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

/* AMD multiplies pairs of bfloat16 as fast as single floats. Elsewhere the gain is unproven,
 * and it rounds more. */
static bool gains_by_bf16(void) { return __builtin_cpu_is("amd"); }
#else
static const cpu_isa *find_avx2(void) { return NULL; }
static const cpu_isa *find_avx512(void) { return NULL; }
static const cpu_isa *find_vnni(void) { return NULL; }
static const cpu_isa *find_bf16(void) { return NULL; }
static bool gains_by_bf16(void) { return false; }
#endif

fr_status cpu_choose_isa(const char *name, const cpu_isa **isa, fr_error *error) {
    const struct {
        const char *name;
        const cpu_isa *usable;
        bool only_by_name;
    } widest_first[] = {{"avx512_bf16", find_bf16(), !gains_by_bf16()},
                        {"avx512_vnni", find_vnni()},
                        {"avx512", find_avx512()},
                        {"avx2", find_avx2()},
                        {"portable", &cpu_isa_portable}};
    bool any = !name || strcmp(name, "auto") == 0;
    for (size_t i = 0; i < sizeof widest_first / sizeof *widest_first; i++) {
        bool automatic = widest_first[i].usable && !widest_first[i].only_by_name;
        if (any ? !automatic : strcmp(name, widest_first[i].name) != 0) {
            continue;
        }
        if (!widest_first[i].usable) {
            return FR_FAIL(error, FR_UNSUPPORTED, "cpu_isa is %s, which this processor lacks",
                           name);
        }
        *isa = widest_first[i].usable;
        return FR_OK;
    }
    return FR_FAIL(
        error, FR_INVALID_ARGUMENT,
        "cpu_isa is \"%s\", but must be auto, portable, avx2, avx512, avx512_vnni or avx512_bf16",
        name);
}
