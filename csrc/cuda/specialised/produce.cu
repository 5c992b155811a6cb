// Casts, the rebuilt norm and RoPE's backward pass, and the choice among all the kernels of squares.cuh.
#include "squares.cuh"

namespace fp8::cuda::specialised {

template <Format F>
struct Recast {
    static FP8_DEVICE void evaluate(const Squares& squares, Place corner, Patch& v) {
        v.load<F>(squares.job.source, corner);
    }
};

template <Format F>
struct Renormalize {
    static FP8_DEVICE void evaluate(const Squares& squares, Place corner, Patch& v) {
        const Norm& norm = squares.job.norm;
        const Place at = patch_in(corner);
        const Input<F> input(squares.job.source, corner);
        const auto statistics = read<FP32, 2 * SIDE>(norm.statistics + 2 * at.row);
        const Line gain = read_gain<SIDE>(norm, at.column);
        FP8_EACH (r, SIDE) {
            v[r] = input[r];
            FP8_EACH (c, SIDE) v[r][c] = (v[r][c] - statistics[2 * r]) * statistics[2 * r + 1] * gain[c];
        }
        v.add(norm.bias, corner);
    }
};

// A patch's columns lie in one half of one head.
struct RotateBackward {
    static FP8_DEVICE void evaluate(const Squares& squares, Place corner, Patch& v) {
        const Rotation& rotation = squares.job.rotation;
        const Place at = patch_in(corner);
        const uint32_t index = squares.channels.quotient(at.column), channel = squares.channels.remainder(at.column);
        const uint32_t group = squares.group_heads.quotient(index), slot = squares.group_heads.remainder(index);
        Heads heads = rotation.values;
        if (slot == rotation.group_queries) heads = rotation.keys;
        if (slot < rotation.group_queries) heads = rotation.queries;
        const uint32_t head = slot < rotation.group_queries ? group * rotation.group_queries + slot : group;
        const char* first = heads.data + uint64_t(head) * uint32_t(heads.head_stride) + channel * bytes_of(BF16);
        const auto row = [&](int r) {
            return first + (squares.batch.quotient(at.row + r) * uint32_t(heads.position_stride) +
                            squares.batch.remainder(at.row + r) * uint32_t(heads.batch_stride));
        };
        FP8_EACH (r, SIDE) v[r] = read<BF16, SIDE>(row(r));
        const bool turns = slot <= rotation.group_queries && channel < 2 * rotation.half, low = channel < rotation.half;
        const int to_partner = (low ? 1 : -1) * int(rotation.half) * bytes_of(BF16);
        const auto turn = [&](int r) {
            const Place angle{squares.batch.quotient(at.row + r), low ? channel : channel - rotation.half};
            Line partner = read<BF16, SIDE>(row(r) + to_partner);
            v[r] *= read<FP32, SIDE>(address<FP32>(rotation.cos, angle));
            partner *= read<FP32, SIDE>(address<FP32>(rotation.sin, angle));
            FP8_EACH (c, SIDE) v[r][c] = fmaf(partner[c], low ? 1.0f : -1.0f, v[r][c]);
        };
        FP8_EACH (pair, SIDE / 2) {
            if (turns) turn(2 * pair), turn(2 * pair + 1);
            __syncwarp();  // keeps the compiler from starting more loads than the registers hold
        }
    }
};

namespace {

bool fits(const Rotation& r, int64_t rows) {
    if (!r.queries.data) return true;
    for (const Heads& h : {r.queries, r.keys, r.values}) {
        if (!is_index(h.position_stride | h.batch_stride | h.head_stride)) return false;
        if (!is_index((rows / r.batch - 1) * h.position_stride + (r.batch - 1) * h.batch_stride)) return false;
    }
    return is_usual(r) && is_index(r.cos.stride);
}

bool outputs_fit(const Produce& job) {
    const Matrix &target = job.target, &transposed = job.transposed;
    if (target.block == SQUARE || (transposed.data && transposed.block == UNSCALED)) return false;
    return fit({target, transposed}) && !(target.block == TILE && transposed.block == TENSOR);
}

bool inputs_fit(const Produce& job) {
    const Matrix &source = job.source, &up = job.up;
    for (const Matrix& m : {job.bias, job.up_bias, job.grad, job.norm.gain, job.norm.bias})
        if (!fit({m})) return false;
    if (source.block == SQUARE || up.block == SQUARE || (up.data && up.format != source.format)) return false;
    if (source.format != BF16 && (job.saved.data || job.saved_up.data)) return false;
    if (job.grad.data && up.data && source.columns % EDGE) return false;  // SwiGLU's halves would share a block
    if (uintptr_t(job.norm.statistics) % 16) return false;
    return fit({source, up, job.saved, job.saved_up}) && fits(job.rotation, job.rows);
}

SquaresKernel kernel_for(const Produce& job) {
    const Format input = job.source.format;
    switch (job.function) {
        case COPY: return input == BF16 ? produce_patches<Recast<BF16>> : produce_patches<Recast<E4M3>>;
        case NORM: return input == BF16 ? produce_patches<Renormalize<BF16>> : produce_patches<Renormalize<E4M3>>;
        case UNROTATE: return produce_patches<RotateBackward>;
        default: return job.grad.data ? backward_kernel(job.function, input) : forward_kernel(job.function, input);
    }
}

}  // namespace

bool launched(const Produce& job, Stream stream) {
    if (job.function == SQUARED_RELU || (job.up.data && job.function != SWIGLU)) return false;
    const int64_t across = job.columns / EDGE, count = job.rows / EDGE * across;
    if (!count || job.dropout.threshold || !outputs_fit(job) || !inputs_fit(job) || !device_has_them()) return false;
    const Rotation& r = job.rotation;
    const Squares squares{job, Divisor(across), Divisor(r.batch), Divisor(r.channels), Divisor(r.group_queries + 2)};
    launch("produce", kernel_for(job), squares, count, THREADS, sizeof(Shared), stream);
    return true;
}

}  // namespace fp8::cuda::specialised
