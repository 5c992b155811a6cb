// The cross-entropy of rows of logits, which their gradient overwrites. fp8/kernels/cross_entropy.py defines it.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels.h"

namespace fp8 {

// What a row's loss needs of some of its logits. One that is not finite makes `sum` NaN.
struct Softmax {
    static constexpr float LOG2_E = 1.44269504f;
    static constexpr float NO_PEAK = -FLT_MAX;  // finite, as a rank may hold nothing but padding

    float peak, sum;  // the largest logit, and the sum of exp(logit - peak)
    float target;     // the label's logit, or zero if that lies elsewhere
};

struct CrossEntropy {
    Matrix logits;
    const int64_t* labels;
    int64_t first, words;   // the word that column 0 stands for, and how many columns are not padding
    Softmax* own;           // if given, all that is written
    const Softmax* shards;  // every rank's `own`, one rank after another; null if the rows are whole
    int64_t ranks;
    const float* weights;  // null where no gradient is wanted
    float* losses;
    float z_loss;  // the gradient is also that of z_loss * logsumexp^2

    // The column of a row's label, or -1.
    FP8_INLINE int64_t label_column(int64_t row) const {
        const int64_t label = labels[row];
        return label >= first && label - first < words ? label - first : -1;
    }

    // In rank order, so that every rank gets the same bits.
    FP8_INLINE Softmax merged(int64_t row) const {
        Softmax whole{Softmax::NO_PEAK, 0, 0};
        for (int64_t rank = 0; rank < ranks; ++rank)
            whole.peak = fmaxf(whole.peak, shards[rank * logits.rows + row].peak);
        for (int64_t rank = 0; rank < ranks; ++rank) {
            const Softmax shard = shards[rank * logits.rows + row];
            whole.sum += shard.sum * expf(shard.peak - whole.peak), whole.target += shard.target;
        }
        return whole;
    }

    // The factor on exp(logit - peak) in a row's gradient.
    FP8_INLINE float gain(float weight, const Softmax& softmax) const {
        if (z_loss != 0) weight *= 1 + 2 * z_loss * (logf(softmax.sum) + softmax.peak);
        return weight / softmax.sum;
    }

    FP8_INLINE void report(int64_t row, const Softmax& softmax) const {
        if (own) own[row] = softmax;
        else losses[row] = logf(softmax.sum) + (softmax.peak - softmax.target);
    }
};

namespace cpu {
void run(const CrossEntropy&, Threads);
}  // namespace cpu

namespace cuda {
void run(const CrossEntropy&, Stream);
}  // namespace cuda

}  // namespace fp8
