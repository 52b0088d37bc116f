#include "avx512.h"

#define ADD_PRODUCTS(weights, inputs, sums)                                                        \
    _mm512_dpbf16_ps(sums, (__m512bh)(weights), (__m512bh)(inputs))

#include "product.h"

static void round_pairs(float *out, const float *in, size_t pairs) {
    size_t i = 0;
    for (; i + LANES <= pairs; i += LANES) {
        const float *next = in + 2 * i;
        vec_store(out + i, (vec)_mm512_cvtne2ps_pbh(vec_load(next + LANES), vec_load(next)));
    }
    for (; i < pairs; i += LANES / 2) {
        __mmask8 present = (__mmask8)((1U << (pairs - i < LANES / 2 ? pairs - i : LANES / 2)) - 1);
        vec values = (vec)_mm512_maskz_loadu_pd(present, in + 2 * i);
        _mm256_mask_storeu_ps(out + i, present, (__m256)_mm512_cvtneps_pbh(values));
    }
}

static void multiply_pairs(const cpu_product *product) { multiply_in_chunks(product, FR_FLOAT32); }

const cpu_pair_kernels cpu_bf16_kernels = {round_pairs, multiply_pairs};
