// The cross-entropy. A block reads a row once for its peak and sum, and again, backwards so that the L2 cache still
// has most of it, to write the gradient.
#include "../cross_entropy.h"
#include "launch.cuh"
#include "machine.cuh"

namespace fp8::cuda {
namespace {

constexpr int ROW_THREADS = 512;  // at most

FP8_DEVICE float exp_of(float x) { return fast_exp2(x * Softmax::LOG2_E); }

// How many of the WIDTH columns from `column` on lie before `end`.
FP8_DEVICE int width_before(int64_t end, int64_t column) {
    return end - column >= WIDTH ? WIDTH : end > column ? int(end - column) : 0;
}

// The peak and the sum of a warp's, in every lane.
FP8_DEVICE void merge_across_warp(float& peak, float& sum) {
    const float own = peak;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2)
        peak = fmaxf(peak, float_of(__shfl_xor_sync(ALL_LANES, bits_of(peak), distance)));
    sum = sum_across<WARP>(sum * exp_of(own - peak));
}

// Each thread keeps its own peak, and rescales its sum when that rises. Thread 0 alone gets the target.
template <Format F>
FP8_DEVICE Softmax softmax_of(const CrossEntropy& job, const Matrix& logits, int64_t row) {
    constexpr int WORDS = WIDTH * bytes_of(F) / 4;
    float peak = Softmax::NO_PEAK, sum = 0, target = 0;
    if (const int64_t label = job.label_column(row); label >= 0 && !threadIdx.x)
        target = unpack(fetch<WORDS>(logits, {row, label, 1}), F).x[0];
    for (int64_t column = threadIdx.x * WIDTH; column < job.words; column += blockDim.x * WIDTH) {
        const int width = width_before(job.words, column);
        Values v = unpack(fetch<WORDS>(logits, {row, column, width}), F);
        float added = 0, raised = peak;
        FP8_EACH (i, WIDTH) added = fmaf(v.x[i], 0.0f, added);  // NaN unless all are finite
        if (width < WIDTH)
            FP8_EACH (i, WIDTH)
                if (i >= width) v.x[i] = -INFINITY;
        FP8_EACH (i, WIDTH) raised = fmaxf(raised, v.x[i]);
        FP8_EACH (i, WIDTH) added += exp_of(v.x[i] - raised);
        sum = fmaf(sum, exp_of(peak - raised), added), peak = raised;
    }
    uint32_t* slots = reinterpret_cast<uint32_t*>(shared_memory);
    const unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    merge_across_warp(peak, sum);
    if (!lane) slots[warp] = bits_of(peak), slots[WARP + warp] = bits_of(sum);
    __syncthreads();  // it also keeps the gradient from overwriting the target before that is read
    const bool filled = lane < blockDim.x / WARP;
    peak = filled ? float_of(slots[lane]) : Softmax::NO_PEAK, sum = filled ? float_of(slots[WARP + lane]) : 0.0f;
    merge_across_warp(peak, sum);
    return {peak, sum, target};
}

template <Format F>
FP8_DEVICE void process_row(const CrossEntropy& job) {
    constexpr int WORDS = WIDTH * bytes_of(F) / 4;
    Matrix logits = job.logits;
    logits.format = F, logits.block = UNSCALED;  // so that the compiler leaves out the other formats
    const int64_t row = blockIdx.x;
    const Softmax softmax = job.shards ? job.merged(row) : softmax_of<F>(job, logits, row);
    if (!threadIdx.x) job.report(row, softmax);
    if (!job.weights) return;
    const int64_t label = job.label_column(row), last = (logits.columns - 1) / WIDTH * WIDTH;
    const float weight = job.weights[row], gain = job.gain(weight, softmax);
    for (int64_t column = last - threadIdx.x * WIDTH; column >= 0; column -= blockDim.x * WIDTH) {
        const Span span{row, column, width_before(logits.columns, column)};
        Values v = unpack(fetch<WORDS>(logits, span), F);
        FP8_EACH (i, WIDTH) v.x[i] = exp_of(v.x[i] - softmax.peak) * gain;
        if (label >= column && label < column + WIDTH)
            FP8_EACH (i, WIDTH) v.x[i] -= i == int(label - column) ? weight : 0.0f;
        trim(v, width_before(job.words, column));
        put<WORDS>(logits, span, pack(v, F, 1));
    }
}

__global__ void __launch_bounds__(ROW_THREADS, 2) cross_entropy(const CrossEntropy job) {
    if (job.logits.format == BF16) process_row<BF16>(job);
    else if (job.logits.format == FP16) process_row<FP16>(job);
    else process_row<FP32>(job);
}

}  // namespace

void run(const CrossEntropy& job, Stream stream) {
    const int64_t warps = blocks_for(job.logits.columns, WARP * WIDTH);
    const int threads = warps * WARP < ROW_THREADS ? int(warps) * WARP : ROW_THREADS;
    launch("cross_entropy", cross_entropy, job, job.logits.rows, threads, 2 * WARP * 4, stream);
}

}  // namespace fp8::cuda
