// The guard of a predicted whole-tensor scale, as fp8/kernels/arguments.py defines it. A guarded producer runs
// under the prediction, its own amax is judged, and it runs again if the prediction was unfit.
#pragma once

#include "matrix.h"

namespace fp8 {

struct Guard {
    float amax;     // of the running call; zero between calls
    float bound;    // for the second run, or zero if there is to be none
    float repairs;  // a count
};

struct Verdict {
    Guard* guard;
    const float* predicted;
    float* amax;  // the caller's, or null
    Format format;

    FP8_INLINE void decide() const {
        constexpr float MOST_HEADROOM = 16, NEW_HEADROOM = 2;
        const float own = guard->amax, bound = float_of(bits_of(*predicted) & MAGNITUDE);
        const bool clips = own > largest(format) * scale_for(bits_of(bound), format);
        const bool unfit = own > 0 && bits_of(own) < EXPONENT && (clips || own * MOST_HEADROOM < bound || bound == 0);
        const Amax raised = bits_of(own * NEW_HEADROOM);
        guard->amax = 0;
        guard->bound = unfit ? float_of(raised < EXPONENT ? raised : EXPONENT - 1) : 0;
        if (unfit && bound != 0) guard->repairs += 1;
        if (amax && *amax == *amax && !(*amax >= own)) *amax = own;
    }
};

// Calls first(job), decide(verdict) and again(job), of which the last must do nothing if its job's bound is zero.
// Without a guard there is only the first. `format` is that of the outputs.
template <class Job, class First, class Decide, class Again>
void run_guarded(Job job, Format format, First first, Decide decide, Again again) {
    if (!job.guard) return first(job);
    const Verdict verdict{job.guard, job.bound, job.amax, format};
    job.amax = &job.guard->amax;
    first(job);
    decide(verdict);
    job.amax = nullptr, job.bound = &job.guard->bound;
    again(job);
}

}  // namespace fp8
