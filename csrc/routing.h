// Moving tokens to their experts and back. fp8/kernels/routing.py defines these.
#pragma once

#include "kernels.h"

namespace fp8 {

struct Permute {
    Matrix source;
    const int32_t* rows;
    Matrix target;

    static FP8_INLINE float scale_of_zeros() { return power_of_two(-126); }
    // The source's row for one of the target's, or -1.
    FP8_INLINE int64_t origin(int64_t row) const { return rows[row] >= 0 && rows[row] < source.rows ? rows[row] : -1; }
};

struct Combine {
    Matrix source;
    const int32_t* places;  // null if each row comes from the same row of the source
    const float* weights;   // null for ones
    int64_t count;          // terms of a row
    Matrix target;
    int hadamard;
    float multiplier;

    // The source's row for a term, or -1.
    FP8_INLINE int64_t origin(int64_t row, int64_t term) const {
        const int64_t place = places ? places[row * count + term] : row;
        return place >= 0 && place < source.rows ? place : -1;
    }
    FP8_INLINE float weight(int64_t row, int64_t term) const { return weights ? weights[row * count + term] : 1.0f; }
};

struct GateBackward {
    Matrix grad, values;
    const float* gates;
    float* out;
};

namespace cpu {
void run(const Permute&, Threads);
void run(const Combine&, Threads);
void run(const GateBackward&, Threads);
}  // namespace cpu

namespace cuda {
void run(const Permute&, Stream);
void run(const Combine&, Stream);
void run(const GateBackward&, Stream);
}  // namespace cuda

}  // namespace fp8
