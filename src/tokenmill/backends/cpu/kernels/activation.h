// Activations, and gates.
#pragma once

#include "simd.h"

enum {
    ACTIVATION_NONE, ACTIVATION_SILU, ACTIVATION_GELU_TANH, ACTIVATION_CLAMPED_SWIGLU,
    ACTIVATION_GELU, ACTIVATION_RELU2,
};

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (1 + power_of_two(of * -LOG2_E)); }

// max(x, 0) less |x| times the normal distribution's tail beyond |x|, to within 1e-6. The
// polynomial is a fit of that tail's logarithm.
INLINE Floats gelu(Floats x) {
    Floats size = magnitude(x);
    Floats tail = mul_add(splat(-0.000475584886f), size, splat(0.00710205253f));
    tail = mul_add(tail, size, splat(-0.0518761294f));
    tail = mul_add(tail, size, splat(-0.45993208f));
    tail = mul_add(tail, size, splat(-1.15082015f));
    tail = mul_add(tail, size, splat(-1.0000319f));
    return mul_add(-size, power_of_two(tail), larger(splat(0), x));
}

// For all but the clamped gate, which has no meaning without its other half.
INLINE Floats activate(int activation, Floats x) {
    if (activation == ACTIVATION_NONE) return x;
    if (activation == ACTIVATION_GELU) return gelu(x);
    if (activation == ACTIVATION_RELU2) return larger(splat(0), x) * x;
    // Both are x times a sigmoid. GELU's is of 2 sqrt(2 / pi) (x + 0.044715 x^3).
    Floats inner = x;
    if (activation == ACTIVATION_GELU_TANH)
        inner = x * mul_add(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f));
    return times_sigmoid(x, inner);
}

// `alpha` and `limit` are the clamped gate's. NaN stays NaN.
INLINE Floats apply_gate(int activation, float alpha, float limit, Floats gate, Floats up) {
    if (activation != ACTIVATION_CLAMPED_SWIGLU) return activate(activation, gate) * up;
    gate = smaller(splat(limit), gate);
    up = larger(splat(-limit), smaller(splat(limit), up));
    return times_sigmoid(gate, gate * alpha) * (up + 1);
}
