#include "avx512.h"

#include "kernels.h"

const cpu_isa cpu_isa_avx512 = KERNELS_NAMED("avx512", &byte_kernels, NULL, NULL);
const cpu_isa cpu_isa_avx512_vnni = KERNELS_NAMED("avx512_vnni", &cpu_vnni_kernels, NULL, NULL);
const cpu_isa cpu_isa_avx512_bf16 =
    KERNELS_NAMED("avx512_bf16", &cpu_vnni_kernels, &cpu_bf16_kernels, NULL);
const cpu_isa cpu_isa_amx = KERNELS_NAMED("amx", &cpu_vnni_kernels, NULL, &cpu_amx_kernels);
