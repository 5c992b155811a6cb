// Kernels that work on many matrices in one launch. fp8/kernels/multi_tensor.py lays out their tables, on the kernel's device.
#pragma once

#include "kernels.h"

namespace fp8 {

// A piece is one CUDA block's share of a matrix. Every entry has at least one.
constexpr int ADAMW_PIECE_TILES = EDGE, SQUARES_PIECE_ROWS = 8, MULTIPLY_PIECE_TILES = 32;

struct Entry {
    int64_t first_piece, first_row;  // counted over the entries before this one
    Matrix matrix;
};

struct AdamEntry {
    int64_t first_piece, factors_row, noise_row;
    Matrix weight, master, grad, exp_avg, exp_avg_sq;
};

static_assert(sizeof(Entry) == 8 * (2 + 8) && sizeof(AdamEntry) == 8 * (3 + 5 * 8), "a Matrix is eight words");

template <class Row>
struct Table {
    const Row* entries;  // null where a launch is for one matrix, which then is among its arguments
    int64_t count, pieces;

    FP8_INLINE int index_of(int64_t piece) const {
        int low = 0, high = int(count) - 1;
        while (low < high) {
            const int middle = (low + high + 1) / 2;
            if (entries[middle].first_piece <= piece) low = middle;
            else high = middle - 1;
        }
        return low;
    }
};

struct RowSquaresMany {
    Table<Entry> table;
    RowSquares common;

    FP8_INLINE RowSquares job(int64_t index) const {
        const Entry& entry = table.entries[index];
        return {entry.matrix, common.out + entry.first_row * common.out_stride, common.out_stride};
    }
};

struct MultiplyMany {
    Table<Entry> table;
    const float* factor;
};

// What changes from step to step travels in the launch's arguments, so a table is copied to the device only once.
struct AdamWMany {
    static constexpr int MOST = 768;  // as many keys as leave the arguments under 4 KiB

    Table<AdamEntry> table;
    AdamW common;
    // For weights under one scale, which take two passes: a new amax, zero at first, and the old scale of each entry.
    float* scratch;
    bool second_pass;
    uint32_t keys[MOST];

    // One `leader` for each entry moves its scale; nobody reads it meanwhile. `new_scale` must outlive the job.
    FP8_INLINE void describe(int64_t index, bool leader, AdamW& job, float& new_scale) const {
        const AdamEntry& entry = table.entries[index];
        job = common;
        job.weight = job.written = entry.weight;
        job.master = entry.master, job.grad = entry.grad;
        job.exp_avg = entry.exp_avg, job.exp_avg_sq = entry.exp_avg_sq;
        job.factors = common.factors + 4 * entry.factors_row;
        job.noise = {keys[index], uint32_t(entry.noise_row), 0};
        if (!scratch) return;
        float *amax = scratch + 2 * index, *old_scale = amax + 1;
        if (second_pass) {
            new_scale = scale_for(bits_of(*amax), entry.weight.format);
            job.weight.scale = old_scale, job.written.scale = &new_scale;
            if (leader && job.factors[0] != 0) *entry.weight.scale = new_scale;
        } else {
            job.amax = amax;
            if (leader) *old_scale = *entry.weight.scale;
        }
    }
};

static_assert(sizeof(AdamWMany) <= 4096);

namespace cpu {
void run(const RowSquaresMany&, Threads);
void run(const MultiplyMany&, Threads);
void run(const AdamWMany&, Threads);
}  // namespace cpu

namespace cuda {
void run(const RowSquaresMany&, Stream);
void run(const MultiplyMany&, Stream);
void run(const AdamWMany&, Stream);
}  // namespace cuda

}  // namespace fp8
