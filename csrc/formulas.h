// The producers' arithmetic, written once for both kinds of processor. A machine `M` supplies:
//   Number, a float or a vector of them, with all, fma, abs, positive_part, by_sign, exp2 and reciprocal;
//   Values, COUNT Numbers that hold up to WIDTH neighbours in a row, and a Span that says which;
//   read, angles and write between those and a matrix; drop; and WHOLE, if no span ever needs to be cut.
// What lies beyond a span's width is left undefined here.
#pragma once

#include "producers.h"

#ifdef __CUDACC__
#define FP8_FORMULA static __device__ __forceinline__
#else
#define FP8_FORMULA static FP8_INLINE
#endif
#define FP8_NUMBERS(i) _Pragma("unroll") for (int i = 0; i < M::COUNT; ++i)

namespace fp8 {

template <class M>
struct Formulas {
    using Number = typename M::Number;
    using Values = typename M::Values;
    using Span = typename M::Span;
    static constexpr float LOG2_E = 1.44269504f;

    FP8_FORMULA Number sigmoid_base2(Number negated) { return M::reciprocal(M::exp2(negated) + 1.0f); }

    // The normal distribution's tail is that of Abramowitz and Stegun's formula 7.1.26, within 1e-7.
    template <bool SLOPE>
    FP8_FORMULA Number gelu(Number x) {
        const Number t = M::reciprocal(M::fma(M::abs(x), M::all(0.23164189f), M::all(1)));
        const Number bell = M::exp2(x * (-0.5f * LOG2_E) * x);
        Number series = M::fma(t, M::all(0.5307027145f), M::all(-0.7265760135f));
        series = M::fma(series, t, M::all(0.7107068705f));
        series = M::fma(series, t, M::all(-0.142248368f));
        series = M::fma(series, t, M::all(0.127414796f));
        const Number tail = series * t * bell;
        if (SLOPE) return M::fma(x * 0.39894228f, bell, M::by_sign(x, tail, 1.0f - tail));
        return M::fma(-M::abs(x), tail, M::positive_part(x));
    }

    // (1 + tanh u) / 2 is the sigmoid of 2u.
    template <bool SLOPE>
    FP8_FORMULA Number gelu_tanh(Number x) {
        constexpr float LINEAR = 1.59576912f, CUBIC = 0.044715f * LINEAR;
        const Number square = x * x;
        const Number s = sigmoid_base2(x * M::fma(square, M::all(-CUBIC * LOG2_E), M::all(-LINEAR * LOG2_E)));
        return SLOPE ? M::fma(x * s * (1.0f - s), M::fma(square, M::all(3 * CUBIC), M::all(LINEAR)), s) : x * s;
    }

    template <bool SLOPE>
    FP8_FORMULA Number silu(Number x) {
        const Number s = sigmoid_base2(x * -LOG2_E);
        return SLOPE ? M::fma(x * s, 1.0f - s, s) : x * s;
    }

    // `positive_part` drops a NaN, and the product with x keeps it.
    template <bool SLOPE>
    FP8_FORMULA Number squared_relu(Number x) {
        return SLOPE ? M::positive_part(x) * 2.0f : M::positive_part(x) * x;
    }

    template <bool SLOPE>
    FP8_FORMULA void activate(Function function, Values& v) {
        if (function == GELU) {
            FP8_NUMBERS(i) v[i] = gelu<SLOPE>(v[i]);
        } else if (function == GELU_TANH) {
            FP8_NUMBERS(i) v[i] = gelu_tanh<SLOPE>(v[i]);
        } else if (function == SQUARED_RELU) {
            FP8_NUMBERS(i) v[i] = squared_relu<SLOPE>(v[i]);
        } else {
            FP8_NUMBERS(i) v[i] = silu<SLOPE>(v[i]);
        }
    }

    FP8_FORMULA void add(Values& v, const Matrix& m, Span span) {
        if (!m.data) return;
        const Values other = M::read(m, span);
        FP8_NUMBERS(i) v[i] += other[i];
    }

    FP8_FORMULA void multiply(Values& v, const Values& other) { FP8_NUMBERS(i) v[i] *= other[i]; }

    FP8_FORMULA void standardize(Values& v, float mean, float inverse) {
        FP8_NUMBERS(i) v[i] = (v[i] - mean) * inverse;
    }

    FP8_FORMULA void apply_gain(Values& v, const Norm& norm, Span span) {
        const Values gain = M::read(norm.gain, span);
        FP8_NUMBERS(i) v[i] *= gain[i] + norm.offset;
    }

    FP8_FORMULA void normalize(Values& v, const Norm& norm, Span span, float mean, float inverse) {
        standardize(v, mean, inverse);
        apply_gain(v, norm, span);
        add(v, norm.bias, span);
    }

    // Where one head of a packed row lies when unpacked.
    struct Head {
        Matrix channels;
        int64_t position;
        bool turns;
    };

    FP8_FORMULA Head head_at(const Rotation& r, int64_t row, uint32_t index) {
        const uint32_t position = uint32_t(row) / r.batch, sample = uint32_t(row) - position * r.batch;
        const uint32_t group = index / (r.group_queries + 2), slot = index - group * (r.group_queries + 2);
        Heads heads = r.values;
        if (slot == r.group_queries) heads = r.keys;
        if (slot < r.group_queries) heads = r.queries;
        const uint32_t own = slot < r.group_queries ? group * r.group_queries + slot : group;
        const int64_t offset = position * heads.position_stride + sample * heads.batch_stride + own * heads.head_stride;
        char* data = heads.data ? heads.data + offset : nullptr;
        return {{data, 1, r.channels, 0, heads.format, UNSCALED}, position, slot <= r.group_queries};
    }

    // How many pieces of a head there are for `rotate`: first the pairs that turn, then the other channels.
    static FP8_INLINE uint32_t pieces_in(uint32_t channels) { return (channels + M::WIDTH - 1) / M::WIDTH; }
    static FP8_INLINE uint32_t pieces_of(const Rotation& r) {
        return pieces_in(r.half) + pieces_in(r.channels - 2 * r.half);
    }

    // A piece is read whole before it is written, so the heads may lie where they were packed.
    FP8_FORMULA void rotate(const Rotate& job, int64_t row, uint32_t index, uint32_t piece) {
        const Rotation& r = job.rotation;
        const Head head = head_at(r, row, index);
        if (!head.channels.data) return;
        const bool paired = piece < pieces_in(r.half);
        const uint32_t channel = paired ? piece * M::WIDTH : 2 * r.half + (piece - pieces_in(r.half)) * M::WIDTH;
        const uint32_t left = (paired ? r.half : r.channels) - channel;
        const int width = !M::WHOLE && left < M::WIDTH ? int(left) : M::WIDTH;
        const Span first{row, int64_t(index) * r.channels + channel, width}, second{row, first.column + r.half, width};
        Values low = M::read(job.packed, first);
        if (paired) {
            Values high = M::read(job.packed, second);
            if (head.turns) {
                const Span angles{head.position, channel, width};
                const Values cos = M::angles(r.cos, angles), sin = M::angles(r.sin, angles);
                FP8_NUMBERS(i) {
                    const Number turned = M::fma(low[i], cos[i], -(high[i] * sin[i]));
                    high[i] = M::fma(high[i], cos[i], low[i] * sin[i]), low[i] = turned;
                }
            }
            M::write(head.channels, {0, channel + r.half, width}, high);
        }
        M::write(head.channels, {0, channel, width}, low);
    }

    // The functions below take a span of the output, and narrow it to what they could compute in one go.
    FP8_FORMULA void narrow(Span& span, int64_t most) {
        if (!M::WHOLE && most < span.width) span.width = int(most);
    }

    FP8_FORMULA Values unrotated(const Rotation& r, Span& span) {
        if (!span.width) return {};
        const uint32_t index = uint32_t(span.column) / r.channels, channel = uint32_t(span.column) - index * r.channels;
        const Head head = head_at(r, span.row, index);
        const bool turns = head.turns && channel < 2 * r.half, low = channel < r.half;
        narrow(span, (!turns ? r.channels : low ? r.half : 2 * r.half) - channel);
        Values v = M::read(head.channels, {0, channel, span.width});
        if (turns) {
            const Span angles{head.position, low ? channel : channel - r.half, span.width};
            multiply(v, M::angles(r.cos, angles));
            Values partner = M::read(head.channels, {0, low ? channel + r.half : channel - r.half, span.width});
            multiply(partner, M::angles(r.sin, angles));
            FP8_NUMBERS(i) v[i] = M::fma(partner[i], M::all(low ? 1 : -1), v[i]);
        }
        return v;
    }

    // A gated function's backward pass gives the gate's gradient and then the other half's, side by side.
    FP8_FORMULA bool in_second_half(const Produce& job, int64_t column) {
        return job.columns > job.source.columns && column >= job.source.columns;
    }

    FP8_FORMULA Values elementwise(const Produce& job, Span& out) {
        const bool second = in_second_half(job, out.column);
        const int64_t column = second ? out.column - job.source.columns : out.column;
        if (job.columns > job.source.columns && out.width) {  // the halves need not meet at a tile's edge
            narrow(out, job.source.columns - column);
            narrow(out, EDGE - column % EDGE);
        }
        const Span span{out.row, column, out.width};
        Values v = M::read(job.source, span);
        if (job.function == COPY) {
            M::drop(v, job.dropout, span);
        } else if (job.function == NORM) {
            const float* statistics = job.norm.statistics + (span.width ? 2 * span.row : 0);
            normalize(v, job.norm, span, statistics[0], statistics[1]);
        } else {
            add(v, job.bias, span);
            if (job.saved.data) M::write(job.saved, span, v);
            if (job.grad.data && !second) activate<true>(job.function, v);
            else activate<false>(job.function, v);
            if (job.up.data && !second) {
                Values up = M::read(job.up, span);
                add(up, job.up_bias, span);
                multiply(v, up);
                if (job.saved_up.data) M::write(job.saved_up, span, up);
            }
            if (job.grad.data) multiply(v, M::read(job.grad, span));
        }
        return v;
    }
};

}  // namespace fp8
