#include "compose/elements.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

const element_facts elements[I64 + 1] = {
    [F32] = {"F32", "float32", 4},
    [F16] = {"F16", "float16", 2},
    [BF16] = {"BF16", "bfloat16", 2},
    [I64] = {"I64", "int64", 8},
};

static float from_half(uint16_t half) {
    int exponent = half >> 10 & 31;
    int significand = (half & 1023) + (exponent ? 1024 : 0);
    float size = exponent == 31 ? NAN : ldexpf((float)significand, (exponent ? exponent : 1) - 25);
    return half >> 15 ? -size : size;
}

static uint16_t to_half(float value) {
    float size = fabsf(value);
    if (!(size < 65520)) {
        return 0x7c00;
    }
    int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    int significand = (int)nearbyintf(ldexpf(size, 10 - exponent));
    return (uint16_t)((signbit(value) ? 0x8000 : 0) + (exponent + 14) * 1024 + significand);
}

float element_load(element type, const void *array, size_t index) {
    if (type == F32) {
        return ((const float *)array)[index];
    }
    uint16_t half = ((const uint16_t *)array)[index];
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return type == BF16 ? value : from_half(half);
}

bool element_store(element type, void *array, size_t index, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (type == F32) {
        ((float *)array)[index] = value;
    } else {
        ((uint16_t *)array)[index] =
            type == F16 ? to_half(value) : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
    return isfinite(value) && isfinite(element_load(type, array, index));
}
