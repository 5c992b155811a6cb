// The cross-entropy, a row at a time: it is still in the cache when its gradient is written.
#include "../cross_entropy.h"

#include "machine.h"
#include "threads.h"

namespace fp8::cpu {
namespace {

// A vector of floats may be read as floats.
FP8_INLINE float* values_of(Tile& tile) { return reinterpret_cast<float*>(tile.v); }

FP8_INLINE Floats exp_of(Floats x) { return Arithmetic::exp2(x * Softmax::LOG2_E); }

// Each lane keeps its own peak, and rescales its sum when that rises.
Softmax softmax_of(const CrossEntropy& job, int64_t row) {
    const int64_t label = job.label_column(row);
    Softmax softmax{Softmax::NO_PEAK, 0, 0};
    Floats peaks = all(Softmax::NO_PEAK), sums{};
    for (int64_t column = 0; column < job.words; column += EDGE) {
        const int width = extent(job.words, column);
        Tile tile;
        load(job.logits, {row, column, width}, tile);
        if (label >= column && label < column + width) softmax.target = values_of(tile)[label - column];
        tile.trim(width);
        Floats added{}, raised = peaks;
        for (const Floats x : tile.v) added += x * 0.0f;  // NaN unless all are finite
        std::fill(values_of(tile) + width, values_of(tile) + EDGE, -INFINITY);
        for (const Floats x : tile.v) raised = _mm256_max_ps(x, raised);
        for (const Floats x : tile.v) added += exp_of(x - raised);
        sums = sums * exp_of(peaks - raised) + added, peaks = raised;
    }
    for (int lane = 0; lane < 8; ++lane) softmax.peak = std::max(softmax.peak, peaks[lane]);
    sums *= exp_of(peaks - softmax.peak);
    for (int lane = 0; lane < 8; ++lane) softmax.sum += sums[lane];
    return softmax;
}

void write_gradient(const CrossEntropy& job, int64_t row, const Softmax& softmax) {
    const int64_t label = job.label_column(row);
    const float weight = job.weights[row], gain = job.gain(weight, softmax);
    for (int64_t column = 0; column < job.logits.columns; column += EDGE) {
        const Span span{row, column, extent(job.logits.columns, column)};
        Tile tile;
        load(job.logits, span, tile);
        for (Floats& x : tile.v) x = exp_of(x - softmax.peak) * gain;
        if (label >= column && label < column + EDGE) values_of(tile)[label - column] -= weight;
        tile.trim(column < job.words ? extent(job.words, column) : 0);
        store(job.logits, span, tile, 0);
    }
}

}  // namespace

void run(const CrossEntropy& job, Threads threads) {
    share(job.logits, job.logits.rows, threads, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
            const Softmax softmax = job.shards ? job.merged(row) : softmax_of(job, row);
            job.report(row, softmax);
            if (job.weights) write_gradient(job, row, softmax);
        }
        return Amax(0);
    });
}

}  // namespace fp8::cpu
