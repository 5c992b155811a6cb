// Moving tokens to their experts and back. Eight lanes gather one tile of the target, so nothing is added atomically.
#include "../routing.h"
#include "launch.cuh"
#include "machine.cuh"

namespace fp8::cuda {
namespace {

__global__ void __launch_bounds__(THREADS) permute(const Permute job) {
    const Span span = own_span(job.target);
    const int64_t origin = span.width ? job.origin(span.row) : -1;
    Stored moved = fetch(job.source, {origin, span.column, origin < 0 ? 0 : span.width});
    if (origin < 0) moved.scale = Permute::scale_of_zeros();
    put(job.target, span, moved);
}

// Distances below 16 lie within a thread, and the others among a tile's lanes. All lanes must take part.
FP8_DEVICE void transform(Values& v, int width) {
    FP8_EACH (stage, 4)
        if (1 << stage < width)
            FP8_EACH (i, WIDTH)
                if (!(i >> stage & 1)) {
                    const float low = v.x[i], high = v.x[i | 1 << stage];
                    v.x[i] = low + high, v.x[i | 1 << stage] = low - high;
                }
#pragma unroll 1
    for (int lanes = 1; lanes * WIDTH < width; lanes *= 2) {
        const float sign = threadIdx.x & lanes ? -1.0f : 1.0f;
        FP8_EACH (i, WIDTH) v.x[i] = fmaf(v.x[i], sign, float_of(__shfl_xor_sync(ALL_LANES, bits_of(v.x[i]), lanes)));
    }
}

// Under expert parallelism most of a token's terms are on other ranks, so an absent one costs only its index.
__global__ void __launch_bounds__(THREADS) combine(const Combine job) {
    const Span span = own_span(job.target);
    Values total{};
#pragma unroll 1
    for (int64_t term = 0; span.width && term < job.count; ++term) {
        const int64_t origin = job.origin(span.row, term);
        if (origin < 0) continue;
        const float weight = job.weight(span.row, term);
        const Values addend = decode(fetch(job.source, {origin, span.column, span.width}), job.source);
        FP8_EACH (i, WIDTH) total.x[i] += addend.x[i] * weight;
    }
    transform(total, job.hadamard);
    FP8_EACH (i, WIDTH) total.x[i] *= job.multiplier;
    trim(total, span.width);
    store(job.target, span, total);
}

// A warp takes a row, and adds in an order that depends on the row's length alone.
__global__ void __launch_bounds__(THREADS) gate_backward(GateBackward job) {
    know_plain<false>(job.grad), know_plain<false>(job.values);
    const int64_t row = int64_t(blockIdx.x) * (THREADS / WARP) + threadIdx.x / WARP;
    const float gate = row < job.grad.rows ? job.gates[row] : 0.0f;
    float sum = 0;
#pragma unroll 1
    for (int64_t column = 0; column < job.grad.columns; column += WARP * WIDTH) {
        const Span span = span_in(job.grad, row, column + threadIdx.x % WARP / TILE_LANES * EDGE);
        const Stored first = fetch(job.grad, span), second = fetch(job.values, span);
        Values grad = unpack(first, job.grad.format), values = unpack(second, job.values.format);
        FP8_EACH (i, WIDTH) sum = fmaf(grad.x[i], values.x[i], sum), grad.x[i] *= gate, values.x[i] *= gate;
        put(job.grad, span, pack(grad, job.grad.format, 1));
        put(job.values, span, pack(values, job.values.format, 1));
    }
    sum = sum_across<WARP>(sum);
    if (threadIdx.x % WARP == 0 && row < job.grad.rows) job.out[row] = sum;
}

}  // namespace

void run(const Permute& job, Stream stream) {
    launch("permute", permute, job, blocks_for(tiles_of(job.target), THREADS / TILE_LANES), THREADS, 0, stream);
}

void run(const Combine& job, Stream stream) {
    launch("combine", combine, job, blocks_for(tiles_of(job.target), THREADS / TILE_LANES), THREADS, 0, stream);
}

void run(const GateBackward& job, Stream stream) {
    launch("gate_backward", gate_backward, job, blocks_for(job.grad.rows, THREADS / WARP), THREADS, 0, stream);
}

}  // namespace fp8::cuda
