/* The tokenizers package rounds a real twice: its digits, and then their product with a power of
 * ten. That last bit of a Unigram score decides between ways to cut a run of one letter, so strtod,
 * which rounds once, would give other ids. */
#include "text/json_number.h"

#include "text/utf8.h"

#include <float.h>
#include <math.h>

enum { EXPONENT_LIMIT = 100000 };

typedef struct decimal {
    uint64_t digits;
    int64_t exponent;
    bool full; /* later digits did not fit */
} decimal;

static bool take(span *text, const char *choices) {
    bool found = text->size > 0 && strchr(choices, text->data[0]);
    *text = span_from(*text, found);
    return found;
}

static bool take_digit(span *text, int *digit) {
    *digit = text->size > 0 ? text->data[0] - '0' : 0;
    return take(text, "0123456789");
}

static void take_digits(span *text, bool is_fraction, decimal *value) {
    for (int digit; take_digit(text, &digit);) {
        value->full |= value->digits > (UINT64_MAX - (uint64_t)digit) / 10;
        if (!value->full) {
            value->digits = value->digits * 10 + (uint64_t)digit;
        }
        value->exponent += (int)value->full - (int)is_fraction;
    }
}

static int take_exponent(span *text) {
    bool negative = take(text, "-");
    take(text, "+");
    int exponent = 0;
    for (int digit; exponent < EXPONENT_LIMIT && take_digit(text, &digit);) {
        exponent = exponent * 10 + digit;
    }
    return negative ? -exponent : exponent;
}

static double to_real(decimal value) {
    double real = (double)value.digits;
    for (; real != 0 && value.exponent < -DBL_MAX_10_EXP; value.exponent += DBL_MAX_10_EXP) {
        real /= pow(10, DBL_MAX_10_EXP);
    }
    double scale = real != 0 ? pow(10, fabs((double)value.exponent)) : 1;
    return value.exponent < 0 ? real / scale : real * scale;
}

fr_status json_number_read(span text, json_number *number, fr_error *error) {
    span rest = text;
    decimal value = {0};
    int sign = take(&rest, "-") ? -1 : 1;
    take_digits(&rest, false, &value);
    *number = (json_number){.is_integer = rest.size == 0};
    if (number->is_integer) {
        if (value.full || value.digits > INT64_MAX) {
            return FR_FAIL(error, FR_BAD_FILE, "integer overflow in %.*s", QUOTED(text));
        }
        number->integer = sign * (int64_t)value.digits;
    }
    if (take(&rest, ".")) {
        take_digits(&rest, true, &value);
    }
    if (take(&rest, "eE")) {
        value.exponent += take_exponent(&rest);
    }
    number->real = sign * to_real(value);
    if (!number->is_integer && number->real == floor(number->real) && fabs(number->real) < 0x1p53) {
        *number = (json_number){true, (int64_t)number->real, number->real};
    }
    return isfinite(number->real)
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "the number %.*s is too large", QUOTED(text));
}
