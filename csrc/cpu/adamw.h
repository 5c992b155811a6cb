// AdamW's arithmetic on one vector, shared by the general step and the direct paths for the levels' formats.
#pragma once

#include "../kernels.h"
#include "tile.h"

namespace fp8::cpu {

struct Update {
    Floats multiplier, correction1, correction2, beta1, rest1, beta2, rest2, eps, decay, lr;

    FP8_INLINE explicit Update(const AdamW& job)
        : multiplier(all(job.factors[1])),
          correction1(all(job.factors[2])),
          correction2(all(job.factors[3])),
          beta1(all(job.beta1)),
          rest1(all(job.rest1)),
          beta2(all(job.beta2)),
          rest2(all(job.rest2)),
          eps(all(job.eps)),
          decay(all(job.decay)),
          lr(all(job.lr)) {}

    FP8_INLINE void moments(Floats grad, Floats& m, Floats& v) const {
        const Floats g = grad * multiplier;
        m = m * beta1 + g * rest1;
        v = v * beta2 + (g * g) * rest2;
    }

    FP8_INLINE Floats movement(Floats m, Floats root) const {
        return (m * correction1) / (root * correction2 + eps) * lr;
    }
};

FP8_INLINE Floats either_nonzero(Floats m, Floats v) {
    return _mm256_cmp_ps(_mm256_or_ps(m, v), Floats{}, _CMP_NEQ_UQ);
}
FP8_INLINE Ints master_draws(Ints hashes) { return _mm256_slli_epi32(hashes, 16); }
FP8_INLINE Ints second_draws(Ints hashes) { return _mm256_add_epi32(hashes, master_draws(hashes)); }

// A value of format W, E4M3 or int8, plus its residual. Both `coarse` and the result are `shortfall` times too small.
template <Format W>
FP8_INLINE Floats with_residual(Floats coarse, Floats residual, float shortfall = 1) {
    if constexpr (W == INT8) return coarse + residual * all(RESIDUAL_STEP);
    const Floats binade = _mm256_max_ps(masked(coarse, EXPONENT), all(power_of_two(min_exponent(E4M3)) / shortfall));
    return coarse + residual * (binade * all(RESIDUAL_STEP / 8));
}

// How many of the residual's steps `scaled` lies above a value of format W: at most 127 either way from the nearest.
template <Format W>
FP8_INLINE Floats steps_between(Floats scaled, Floats coarse) {
    if constexpr (W == INT8) return (scaled - coarse) * all(RESIDUAL_STEPS);
    // RESIDUAL_STEPS over the spacing, by subtracting exponents.
    const Ints per_unit =
        _mm256_sub_epi32(all32(bits_of(8 * RESIDUAL_STEPS) + (127 << 23)), bits(binade<E4M3>(coarse)));
    return (scaled - coarse) * floats(per_unit);
}

FP8_INLINE Floats rounded_steps(Floats steps, Ints hashes) {
    return _mm256_floor_ps(_mm256_fmadd_ps(_mm256_cvtepi32_ps(hashes & all32(0xFFFF)), all(0x1p-16f), steps));
}

// A direct step does for a whole tile what the general one does, or writes nothing and returns DECLINED.
constexpr Amax DECLINED = ~Amax{};
using DirectStep = Amax (*)(const AdamW& job, const Span& span, Tile& values);

// The direct step for a job's formats, or null.
DirectStep direct_step(const AdamW& job);

// Stores a whole tile of an E4M3 weight and its residual, if no value exceeds `amax` and that fits its scale.
bool store_e4m3_weight(const AdamW& job, const Span& span, const Tile& values, Amax amax);

}  // namespace fp8::cpu
