// How the norms' kernels spread a row over a block, sixteen values to a thread, and sum along it.
#pragma once

#include "launch.cuh"
#include "machine.cuh"

namespace fp8::cuda {

constexpr int FORWARD_THREADS = 1024, BACKWARD_THREADS = 512;  // at most
constexpr int SLOT_SETS = 5, SLOT_BYTES = SLOT_SETS * WARP * 4;
constexpr int ROWS_AHEAD = 512;  // about as many blocks as run at once

FP8_INLINE int64_t chunks_in(int64_t columns, int threads) { return (columns - 1) / (threads * WIDTH) + 1; }

inline int threads_for(int64_t columns, int most) {
    return int(blocks_for(columns, int(chunks_in(columns, most)) * WARP * WIDTH)) * WARP;
}

FP8_DEVICE uint32_t* slots(int set) { return reinterpret_cast<uint32_t*>(shared_memory) + set * WARP; }

// A block's sum is offered, and collected after a barrier.
FP8_DEVICE void offer(float sum, int set) {
    sum = sum_across<WARP>(sum);
    if (threadIdx.x % WARP == 0) slots(set)[threadIdx.x / WARP] = bits_of(sum);
}

FP8_DEVICE float collect(int set) {
    return sum_across<WARP>(threadIdx.x % WARP < blockDim.x / WARP ? float_of(slots(set)[threadIdx.x % WARP]) : 0.0f);
}

// For usual matrices: false unless the job is a bare norm of rows as narrow as a head.
bool launched_by_head(const AddNorm&, Stream);
bool launched_by_head(const NormBackward&, Stream);

}  // namespace fp8::cuda
