// E2M1, sixteen values at a time: the arithmetic that the CPU and CUDA kernels share.
// fp8/fp4/reference.py defines it, and fp8/fp4/packed.py the layout of a packed row.
#pragma once

#include <cmath>

#include "kernels.h"

#ifdef __CUDACC__
#define FP4_EACH(i) _Pragma("unroll") for (int i = 0; i < GROUP; ++i)
#else  // a loop that is unrolled first is not vectorised
#define FP4_EACH(i) _Pragma("GCC unroll 1") for (int i = 0; i < GROUP; ++i)
#endif

namespace fp8 {

constexpr int GROUP = 16;  // values under one block scale; their codes fill eight bytes

struct PackedRows {
    Matrix bytes;
    int64_t blocks_at, scale_at;  // bytes into a row; `blocks_at` is zero without block scales

    FP8_INLINE char* codes(int64_t row, int64_t column) const { return bytes.at(row, column / 2); }
    FP8_INLINE uint8_t& block(int64_t row, int64_t column) const {
        return *reinterpret_cast<uint8_t*>(bytes.at(row, blocks_at + column / GROUP));
    }
    FP8_INLINE float scale(int64_t row) const { return *reinterpret_cast<float*>(bytes.at(row, scale_at)); }
};

// Of two magnitudes, with NaN as the greatest. Choosing among integers keeps a loop vectorised.
FP8_INLINE float lesser(float a, float b) {
    const uint32_t first = bits_of(a), second = bits_of(b);
    return float_of(first < second ? first : second);
}

// base^exponent to a few units in the last place, for a base in [0, 1] and an exponent in (-1, 0]. A base of zero
// counts as 2^-127. Unlike powf, it is vectorised and gives the same bits everywhere.
FP8_INLINE float inverse_power(float base, float exponent) {
    const int binade = (int(bits_of(base)) - 0x3F3504F3) >> 23;  // which leaves a factor between 0.707 and 1.414
    const float factor = float_of(bits_of(base) - (uint32_t(binade) << 23)), s = (factor - 1) / (factor + 1), z = s * s;
    const float log2 = float(binade) + s * (2.88539008f + z * (0.96179669f + z * (0.57707802f + z * 0.41219858f)));
    const float power = log2 * exponent;
    const int whole = int(power + 0.5f);
    const float t = (power - float(whole)) * 0.69314718f;
    const float tail = 1 + t * (1.0f / 4) * (1 + t * (1.0f / 5) * (1 + t * (1.0f / 6)));
    return (1 + t * (1 + t * 0.5f * (1 + t * (1.0f / 3) * tail))) * power_of_two(whole);
}

// The E4M3 code nearest to a magnitude, and a code's value.
FP8_INLINE uint32_t block_code(float wanted) {
    const float magnitude = wanted < largest(E4M3) ? wanted : largest(E4M3), normal = power_of_two(min_exponent(E4M3));
    const uint32_t binade = bits_of(magnitude > normal ? magnitude : normal) & EXPONENT, magic = binade + (20 << 23);
    return bits_of(magnitude + float_of(magic)) - magic + ((binade - bits_of(normal)) >> 20);
}
FP8_INLINE float block_value(uint32_t code) {
    return code < 8 ? float(code) * power_of_two(-9) : float_of((code + (120 << 3)) << 20);
}

// The place of a magnitude among the E2M1 points, and a place's point.
FP8_INLINE int nearest_place(float m) {
    return (m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) + (m >= 3.5f) + (m > 5);
}
FP8_INLINE uint32_t point_bits(uint32_t place) { return place < 2 ? place * (126 << 23) : (place + 252) << 22; }

// The squared error of a group under a block scale. It is summed in integers, so that the order does not matter.
FP8_INLINE float rounding_error(const float (&x)[GROUP], float scale, uint32_t code) {
    const float block = block_value(code), unit = scale * block;
    int sum = 0;
    FP4_EACH(i) {
        const float m = fabsf(x[i]) / unit;
        const int off = int(lesser(fabsf(m - float_of(point_bits(nearest_place(m)))), 2) * 4096);
        sum += off * off;
    }
    return float(sum) * block * block;
}

struct Pack {
    Matrix source;
    PackedRows target;    // its row scales are already in place
    const float* bounds;  // each row's least and greatest value, or null
    const float* amaxes;  // of each 16 x 16 square, or null where each group goes by its own
    bool stochastic;
    Noise noise;
    bool four_over_six;  // whether a group's largest magnitude may become 4, where that errs less than 6

    // The codes of the `width` values in `x`, the first in the lowest bits. Writes the group's block scale.
    FP8_INLINE uint64_t group(float (&x)[GROUP], int64_t row, int64_t column, int width) const {
        if (bounds) {
            const float low = bounds[2 * row], high = bounds[2 * row + 1];
            FP4_EACH(i) x[i] = x[i] < low ? low : x[i];
            FP4_EACH(i) x[i] = x[i] > high ? high : x[i];
        }
        if (width < GROUP) {
            FP4_EACH(i) x[i] = i < width ? x[i] : 0.0f;
        }
        float unit = target.scale(row);
        if (target.blocks_at) {
            int amax = 0;
            FP4_EACH(i) amax = amax > int(bits_of(x[i]) & MAGNITUDE) ? amax : int(bits_of(x[i]) & MAGNITUDE);
            if (amaxes && width)
                amax = bits_of(amaxes[row / GROUP * ((source.columns + GROUP - 1) / GROUP) + column / GROUP]);
            const float wanted = float_of(amax) / (6 * unit);
            uint32_t code = block_code(wanted);
            code += stochastic && code < 126 && block_value(code) < wanted;
            if (four_over_six && code) {
                const uint32_t four = block_code(float_of(amax) / (4 * unit));
                code = rounding_error(x, unit, four) < rounding_error(x, unit, code) ? four : code;
            }
            target.block(row, column) = uint8_t(code);
            unit = code ? unit * block_value(code) : float_of(EXPONENT);
        }
        int codes[GROUP];
        if (stochastic) {
            const uint32_t counter = noise.counter(row, column);
            FP4_EACH(i) {
                const float m = fabsf(x[i]) / unit, place = lesser(lesser(2 * m, m + 2), 0.5f * m + 4);
                const float nudged = place + float(int(scramble(counter + i * COLUMN_STEP) >> 16)) * power_of_two(-16);
                codes[i] = int(lesser(nudged, 7)) & -int(m == m);
            }
        } else {
            FP4_EACH(i) codes[i] = nearest_place(fabsf(x[i]) / unit);
        }
        uint32_t low = 0, high = 0;
        FP4_EACH(i) {
            const uint32_t placed = (codes[i] | bits_of(x[i]) >> 31 << 3) << (i & 7) * 4, upper = -uint32_t(i >> 3);
            low |= placed & ~upper, high |= placed & upper;
        }
        return low | uint64_t(high) << 32;
    }
};

struct Unpack {
    PackedRows source;
    Matrix target;
    bool scaled;  // whether the row scales are applied

    FP8_INLINE void group(uint64_t codes, int64_t row, int64_t column, float (&x)[GROUP]) const {
        const float block = source.blocks_at ? block_value(source.block(row, column)) : 1.0f;
        const float scale = scaled ? source.scale(row) : 1.0f;
        const uint32_t low = uint32_t(codes), high = uint32_t(codes >> 32);
        FP4_EACH(i) {
            const uint32_t code = (i < 8 ? low : high) >> (i & 7) * 4;
            x[i] = float_of(point_bits(code & 7) | code >> 3 << 31) * block * scale;
        }
    }
};

// Multiplies a weight's gradient by the differentiable estimator's slope.
struct Estimate {
    Matrix grad, weight;
    PackedRows packed;  // for its row scales
    float inverse_k;

    FP8_INLINE void group(float (&gradient)[GROUP], const float (&values)[GROUP], int64_t row) const {
        const float scale = packed.scale(row), factor = inverse_k;
        FP4_EACH(i) {
            const float m = lesser(fabsf(values[i]) / scale, 6);
            const float steps = m * power_of_two(1 - (m >= 2) - (m >= 4)), u = 2 * (steps - float(int(steps))) - 1;
            gradient[i] *= lesser(inverse_power(fabsf(u), factor - 1) * factor, 3);
        }
    }
};

namespace cpu {
void run(const Pack&, Threads);
void run(const Unpack&, Threads);
void run(const Estimate&, Threads);
}  // namespace cpu

namespace cuda {
void run(const Pack&, Stream);
void run(const Unpack&, Stream);
void run(const Estimate&, Stream);
}  // namespace cuda

}  // namespace fp8
