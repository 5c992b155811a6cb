// The residual sum with its norm, and their backward pass. A block holds a row in its registers, sixteen values to
// a thread. A row too wide for that is cut into chunks with a block each, which also reads the others for their sums.
#include "guard.cuh"
#include "rows.cuh"
#include "specialised.h"

namespace fp8::cuda {
namespace {

struct Chunks {
    unsigned count, own, index;  // `index` is the block's row, or its group of rows

    FP8_DEVICE Chunks(const Matrix& m, unsigned block)
        : count(unsigned(m.columns - 1) / (blockDim.x * WIDTH) + 1), own(block % count), index(block / count) {}

    // This thread's part of the chunk that lies `back` places before the block's own, cyclically.
    FP8_DEVICE Span span(const Matrix& m, int64_t row, unsigned back = 0) const {
        const unsigned chunk = back <= own ? own - back : own + count - back;
        return span_in(m, row, int64_t(chunk) * blockDim.x * WIDTH + threadIdx.x / TILE_LANES * EDGE);
    }
};

// The sum as it is stored, which is what the backward pass will see.
template <class M>
FP8_DEVICE typename M::Values residual_sum(const AddNorm& job, Span span, bool writes) {
    using F = Formulas<M>;
    if (!job.addend.data) return M::read(job.source, span);
    prefetch(job.source, span);
    auto v = M::read(job.addend, span);
    F::add(v, job.bias, span);
    M::drop(v, job.dropout, span);
    F::add(v, job.source, span);
    if (writes) M::write(job.total, span, v);
    return {unpack(pack(v, job.total.format, 1), job.total.format)};
}

template <bool USUAL>
FP8_DEVICE void forward(AddNorm job, unsigned block) {
    using M = Machine<USUAL>;
    know_plain<USUAL>(job.source), know_plain<USUAL>(job.addend), know_plain<USUAL>(job.bias),
        know_plain<USUAL>(job.total);
    know_plain<USUAL>(job.norm.gain), know_plain<USUAL>(job.norm.bias);
    know(job.saved, E4M3, TILE);
    const Chunks chunks(job.source, block);
    const int64_t row = chunks.index;
    const Span ahead = chunks.span(job.source, row + ROWS_AHEAD);
    prefetch(job.source, ahead), prefetch(job.addend, ahead);

    // The mean, and then the mean square about it. Each pass ends with the block's own chunk.
    const bool normalizes = job.norm.gain.data;
    const int first = normalizes && job.norm.centred ? 0 : 1;
    float mean = 0, variance = 0;
    typename M::Values v;
#pragma unroll 1
    for (int pass = first; pass < 2; ++pass) {
        float sum = 0;
#pragma unroll 1
        for (unsigned back = normalizes ? chunks.count : 1; back--;) {
            const Span span = chunks.span(job.source, row, back);
            if (pass == first || chunks.count > 1) v = residual_sum<M>(job, span, pass == first && !back);
            auto d = v;
            FP8_EACH (i, WIDTH) d[i] -= mean;
            M::trim(d, span);
            FP8_EACH (i, WIDTH) sum = fmaf(d[i], pass ? d[i] : 1.0f, sum);
        }
        if (!normalizes) return;
        offer(sum, pass);
        __syncthreads();
        variance = collect(pass) / float(job.source.columns);
        if (!pass) mean = variance;
    }
    const float inverse = 1 / sqrtf(variance + job.norm.eps);
    if (!chunks.own && !threadIdx.x) job.norm.statistics[2 * row] = mean, job.norm.statistics[2 * row + 1] = inverse;

    const Span span = chunks.span(job.source, row);
    if (job.saved.data) M::write(job.saved, span, v);
    Formulas<M>::normalize(v, job.norm, span, mean, inverse);
    M::trim(v, span);
    const Amax peak = peak_of(v);
    if (job.target.data) M::emit(job.target, span, v, peak, job.bound);
    if (job.amax) raise_amax(job.amax, block_amax(peak, slots(2)));
}

// A thread's running column sums, in shared memory because its registers are full.
struct ColumnSums {
    static FP8_DEVICE uint4& piece(int plane, int i) {
        return shared_memory[SLOT_BYTES / 16 + (4 * plane + i) * blockDim.x + threadIdx.x];
    }

    static FP8_DEVICE void add(int plane, const Values& v) {
        FP8_EACH (i, 4) {
            const uint4 old = piece(plane, i);
            const auto sum = [&](uint32_t word, int j) { return bits_of(float_of(word) + v.x[4 * i + j]); };
            piece(plane, i) = make_uint4(sum(old.x, 0), sum(old.y, 1), sum(old.z, 2), sum(old.w, 3));
        }
    }

    static FP8_DEVICE Stored stored(int plane) {
        Stored s{};
        FP8_EACH (i, 4) {
            const uint4 v = piece(plane, i);
            s.word[4 * i] = v.x, s.word[4 * i + 1] = v.y, s.word[4 * i + 2] = v.z, s.word[4 * i + 3] = v.w;
        }
        return s;
    }
};

// A block takes a group of rows, one after the other, while the next is on its way.
template <bool USUAL>
FP8_DEVICE void backward(NormBackward job, unsigned block) {
    using M = Machine<USUAL>;
    using F = Formulas<M>;
    know_plain<USUAL>(job.grad), know_plain<USUAL>(job.residual), know_plain<USUAL>(job.total),
        know_plain<USUAL>(job.norm.gain);
    const Chunks chunks(job.source, block);
    const int64_t begin = job.first_row(chunks.index), end = job.first_row(int64_t(chunks.index) + 1);
    for (int i = 0; i < 4 * job.planes; ++i) ColumnSums::piece(0, i) = make_uint4(0, 0, 0, 0);
    Amax amax = 0;
#pragma unroll 1
    for (int64_t row = begin; row < end; ++row) {
        const Span span = chunks.span(job.source, row), next = chunks.span(job.source, row + 1);
        if (row + 1 < end) prefetch(job.grad, next), prefetch(job.source, next), prefetch(job.residual, next);
        const float mean = job.norm.statistics[2 * row], inverse = job.norm.statistics[2 * row + 1];
        float along_one = 0, along_x = 0;
        typename M::Values g, x;
#pragma unroll 1
        for (unsigned back = chunks.count; back--;) {
            const Span part = chunks.span(job.source, row, back);
            g = M::read(job.grad, part), x = M::read(job.source, part);
            F::standardize(x, mean, inverse);
            M::trim(g, part), M::trim(x, part);
            if (!back) {
                auto product = g;
                F::multiply(product, x);
                ColumnSums::add(0, product);
                if (job.planes > 1) ColumnSums::add(1, g);
            }
            F::apply_gain(g, job.norm, part);
            FP8_EACH (i, WIDTH) along_one += g[i], along_x = fmaf(g[i], x[i], along_x);
        }
        const int set = row % 2 * 2;  // a fast warp's next offer must not reach a slow warp's collection
        offer(along_one, set), offer(along_x, set + 1);
        __syncthreads();
        along_one = job.norm.centred ? collect(set) / float(job.source.columns) : 0.0f;
        along_x = collect(set + 1) / float(job.source.columns);
        FP8_EACH (i, WIDTH) g[i] = fmaf(x[i], -along_x, g[i] - along_one) * inverse;
        F::add(g, job.residual, span);
        M::write(job.total, span, g);
        M::drop(g, job.dropout, span);
        M::trim(g, span);
        if (job.planes > 2) ColumnSums::add(2, g);
        const Amax peak = peak_of(g);
        amax = larger(amax, peak);
        if (job.target.data) M::emit(job.target, span, g, peak, job.bound);
    }
    const int64_t columns = job.source.columns;
    const Matrix sums{reinterpret_cast<char*>(job.sums), job.planes * job.groups, columns, 4 * columns, FP32, UNSCALED};
#pragma unroll 1
    for (int plane = 0; plane < job.planes; ++plane)
        put(sums, chunks.span(sums, plane * job.groups + chunks.index), ColumnSums::stored(plane));
    if (job.amax) raise_amax(job.amax, block_amax(amax, slots(4)));
}

__global__ void __launch_bounds__(FORWARD_THREADS) add_norm(AddNorm job) { forward<true>(job, blockIdx.x); }
__global__ void __launch_bounds__(FORWARD_THREADS) add_norm_any(const Pieces<AddNorm> pieces) {
    pieces.each([&](unsigned block) { forward<false>(pieces.job, block); });
}
__global__ void __launch_bounds__(BACKWARD_THREADS, 1) norm_backward(NormBackward job) {
    backward<true>(job, blockIdx.x);
}
__global__ void __launch_bounds__(BACKWARD_THREADS, 1) norm_backward_any(const Pieces<NormBackward> pieces) {
    pieces.each([&](unsigned block) { backward<false>(pieces.job, block); });
}

}  // namespace

void run(const AddNorm& job, Stream stream) {
    const int threads = threads_for(job.source.columns, FORWARD_THREADS);
    const int64_t blocks = job.source.rows * chunks_in(job.source.columns, threads);
    const bool usual =
        are_usual({job.source, job.addend, job.bias, job.total, job.saved, job.norm.gain, job.norm.bias, job.target});
    const auto any = [=](const AddNorm& own, const float* needed) {
        launch_pieces("add_norm", add_norm_any, own, blocks, threads, SLOT_BYTES, stream, needed);
    };
    const auto fastest = [=](const AddNorm& own) {
        if ((usual && launched_by_head(own, stream)) || specialised::launched(own, stream)) return;
        if (usual) launch("add_norm", add_norm, own, blocks, threads, SLOT_BYTES, stream);
        else any(own, nullptr);
    };
    launch_guarded(job, job.target.format, stream, fastest, [=](const AddNorm& own) { any(own, own.bound); });
}

void run(const NormBackward& job, Stream stream) {
    const int threads = threads_for(job.source.columns, BACKWARD_THREADS);
    const int64_t blocks = job.groups * chunks_in(job.source.columns, threads);
    const int shared = SLOT_BYTES + int(job.planes) * threads * WIDTH * 4;
    const bool usual = are_usual({job.grad, job.source, job.residual, job.norm.gain, job.total, job.target});
    const auto any = [=](const NormBackward& own, const float* needed) {
        launch_pieces("norm_backward", norm_backward_any, own, blocks, threads, shared, stream, needed);
    };
    const auto fastest = [=](const NormBackward& own) {
        if ((usual && launched_by_head(own, stream)) || specialised::launched(own, stream)) return;
        if (usual) launch("norm_backward", norm_backward, own, blocks, threads, shared, stream);
        else any(own, nullptr);
    };
    launch_guarded(job, job.target.format, stream, fastest, [=](const NormBackward& own) { any(own, own.bound); });
}

}  // namespace fp8::cuda
