/* What the formulas of bundle/dimensions.py need beyond math.h, with Python's meaning. */
#ifndef TUNEMILL_FORMULAS_H
#define TUNEMILL_FORMULAS_H

#include <math.h>
#include <stdint.h>

static inline double modulo(double a, double b) {
    double rest = fmod(a, b);
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline double floor_divide(double a, double b) { return round((a - modulo(a, b)) / b); }

/* The bits of the nearest float16, which has a fraction of 10 bits, or bfloat16, which has 7. */
static inline uint16_t to_16_bits(double value, int fraction) {
    int bias = (1 << (14 - fraction)) - 1, infinity = (2 * bias + 1) << fraction;
    if (isnan(value)) return 0x7fff;
    int bits = infinity;
    if (!isinf(value)) {
        int exponent = ilogb(value) < 1 - bias ? 1 - bias : ilogb(value);
        int digits = (int)nearbyint(scalbn(fabs(value), fraction - exponent));
        bits = ((exponent + bias - 1) << fraction) + digits;
    }
    return (uint16_t)((signbit(value) ? 0x8000 : 0) | (bits < infinity ? bits : infinity));
}

#endif
