// The arguments of the kernels that compute a product's operand and round it in the same pass.
// fp8/kernels/producers.py has checked them. A vector is a matrix whose rows all lie in one place.
#pragma once

#include "guard.h"
#include "kernels.h"

namespace fp8 {

// An element is kept, and multiplied by `gain`, if the hash of its position reaches `threshold`.
struct Dropout {
    Noise noise;
    uint32_t threshold;  // zero for no dropout
    float gain;
};

struct Norm {
    Matrix gain, bias;
    float offset;  // added to the gain
    float eps;
    bool centred;       // LayerNorm, not RMSNorm
    float* statistics;  // each row's mean and reciprocal deviation
};

// [positions, batch, heads, channels], with strides in bytes.
struct Heads {
    char* data;
    int64_t position_stride, batch_stride, head_stride;
    Format format;
};

// A packed row goes group by group: a group's queries, its key, its value. Channel i < half turns with i + half.
struct Rotation {
    Heads queries, keys, values;
    Matrix cos, sin;
    uint32_t batch, group_queries, channels, half;
};

// GeGLU is GELU_TANH with an `up`.
enum Function : int { COPY, NORM, GELU, GELU_TANH, SWIGLU, UNROTATE, SQUARED_RELU };

// A function of each element, taken a square at a time. With `grad`, an activation function's backward pass.
struct Produce {
    Function function;
    int64_t rows, columns;
    Matrix target, transposed;
    float* amax;
    const float* bound;  // if given, whole-tensor scales are made from it
    float* sums;         // of the columns, for each stripe of 128 rows
    Guard* guard;

    Matrix source, bias, saved;  // the function's input is source + bias, and `saved` takes a copy of that
    Matrix up, up_bias, saved_up;
    Matrix grad;
    Dropout dropout;
    Norm norm;
    Rotation rotation;

    FP8_INLINE Format format() const { return target.data ? target.format : transposed.format; }
};

// total = source + dropout(addend + bias) if there is an addend, and target = norm(total) if there is a norm.
struct AddNorm {
    Matrix source, addend, bias;
    Dropout dropout;
    Matrix total, saved;
    Norm norm;
    Matrix target;
    float* amax;
    const float* bound;
    Guard* guard;
};

// total = the gradient of the norm's input + residual, and target = dropout(total).
struct NormBackward {
    Matrix grad, source, residual;
    Norm norm;
    Matrix total;
    Dropout dropout;
    Matrix target;
    float* amax;
    const float* bound;
    Guard* guard;
    // [planes, groups, columns]: each group of rows' share of the gain's gradient, the bias's, and the target's sum.
    float* sums;
    int64_t planes, groups;

    FP8_INLINE int64_t first_row(int64_t group) const { return group * source.rows / groups; }
};

struct Rotate {
    Matrix packed;
    Rotation rotation;
};

namespace cpu {
void run(const Produce&, Threads);
void run(const AddNorm&, Threads);
void run(const NormBackward&, Threads);
void run(const Rotate&, Threads);
}  // namespace cpu

namespace cuda {
void run(const Produce&, Stream);
void run(const AddNorm&, Stream);
void run(const NormBackward&, Stream);
void run(const Rotate&, Stream);
}  // namespace cuda

}  // namespace fp8
