#include "avx512.h"

/* In assembly, since GCC would neither fold the broadcast in nor keep the rows interleaved. */
INLINE vec_ints add_byte_products(vec_ints sums, vec_bits codes, const int8_t (*inputs)[4]) {
    __asm__ volatile("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(codes), "m"(*inputs));
    return sums;
}
#define HAS_ADD_BYTE_PRODUCTS

#include "byte_product.h"

const cpu_byte_kernels cpu_vnni_kernels = {quantise, multiply_bytes};
