// One AdamW step on stored state. A block takes 128 tiles, which form a square if the weight is in squares. It steps
// them and stores their moments and masters; the new weights wait in shared memory for the block's amax.
// A launch covers one matrix or a whole table of them.
#include "../tables.h"
#include "launch.cuh"
#include "tile.cuh"

namespace fp8::cuda {
namespace {

// A block's work. It lies in shared memory, after the square: its sixty words would not fit in registers.
struct Share {
    AdamW job;
    unsigned piece;
    float new_scale;
};

FP8_DEVICE Share& own_share(const AdamWMany& many) {
    Share& share = *reinterpret_cast<Share*>(shared_memory + SharedSquare::BYTES / sizeof(uint4));
    if (threadIdx.x == 0 && many.table.entries) {
        const int index = many.table.index_of(blockIdx.x);
        share.piece = blockIdx.x - unsigned(many.table.entries[index].first_piece);
        many.describe(index, share.piece == 0, share.job, share.new_scale);
    } else if (threadIdx.x == 0) {
        share.piece = blockIdx.x, share.job = many.common;
    }
    __syncthreads();
    return share;
}

FP8_DEVICE Span span_of_slot(const Share& share, int slot) {
    const Matrix& weight = share.job.weight;
    if (weight.block != SQUARE) return span_of_tile(weight, int64_t(share.piece) * ADAMW_PIECE_TILES + slot);
    const unsigned across = unsigned(blocks_in(weight.columns));
    return span_in(weight, int64_t(share.piece / across) * EDGE + slot, int64_t(share.piece % across) * EDGE);
}

// A weight that has a residual is E4M3 or int8. These are its stored values, without their scale.
FP8_DEVICE Values coarse_values(const Stored& weight, Format format) {
    return format == INT8 ? unpack(weight, INT8) : unpack(weight, E4M3);
}

// Eight times the distance from such a value to its neighbours, as its bits. In E4M3 that is the value's binade.
FP8_DEVICE uint32_t binade(float x, Format format) {
    const uint32_t exponent = format == INT8 ? 0 : EXPONENT;
    return larger(bits_of(x) & exponent, bits_of(power_of_two(format == INT8 ? 3 : min_exponent(E4M3))));
}

// Updates the moments, and returns Adam's step before the rate is applied.
FP8_DEVICE Values step_moments(const AdamW& job, Span span, uint32_t counter) {
    const Stored grad = fetch(job.grad, span), old_m = fetch(job.exp_avg, span), old_v = fetch(job.exp_avg_sq, span);
    const float multiplier = job.factors[1], correction1 = job.factors[2], correction2 = job.factors[3];
    const Values g = decode(grad, job.grad);
    Values m = decode(old_m, job.exp_avg), v = decode(old_v, job.exp_avg_sq), update;
    uint32_t nonzero = 0;
    FP8_EACH (i, WIDTH) {
        const float scaled = g.x[i] * multiplier;
        const float square = (job.stores_root() ? v.x[i] * v.x[i] : v.x[i]) * job.beta2 + (scaled * scaled) * job.rest2;
        const float root = sqrtf(square);
        m.x[i] = m.x[i] * job.beta1 + scaled * job.rest1;
        v.x[i] = job.stores_root() ? root : square;
        update.x[i] = (m.x[i] * correction1) / (root * correction2 + job.eps);
        nonzero |= uint32_t(m.x[i] != 0 || square != 0) << i;
    }
    if (!job.amax) {
        trim(m, span.width);
        put(job.exp_avg, span, encode(m, job.exp_avg, scale_of(m, job.exp_avg), {counter, FIRST_DRAW}));
        trim(v, span.width);
        put(job.exp_avg_sq, span,
            encode(v, job.exp_avg_sq, scale_of(v, job.exp_avg_sq), {counter, SECOND_DRAW, nonzero}));
    }
    return update;
}

FP8_DEVICE Values load_master(const AdamW& job, Span span) {
    const bool needs_weight = !job.has_full_master() || job.weight.block == UNSCALED;
    const Span none{span.row, span.column, 0};
    const Stored weight = fetch(job.weight, needs_weight ? span : none);
    if (!job.master.data) return decode(weight, job.weight);
    Values values = decode(fetch(job.master, span), job.master);
    if (job.has_residual()) {
        const Format format = job.weight.format;
        const Values coarse = coarse_values(weight, format);
        FP8_EACH (i, WIDTH) {
            const float unit = float_of(binade(coarse.x[i], format)) * (RESIDUAL_STEP / 8);
            values.x[i] = (coarse.x[i] + values.x[i] * unit) * weight.scale;
        }
    } else if (needs_weight) {  // a plain weight that is no longer the master's rounding wins
        const Format format = job.weight.format == FP32 ? FP32 : job.weight.format == BF16 ? BF16 : FP16;
        const Values rounded = unpack(pack(values, format, 1), format), plain = unpack(weight, format);
        FP8_EACH (i, WIDTH)
            if (!(rounded.x[i] == plain.x[i])) values.x[i] = plain.x[i];
    }
    return values;
}

// Steps a span, and returns what the weight is to be rounded from.
FP8_DEVICE Values step(const AdamW& job, Span span) {
    const uint32_t counter = job.noise.counter(span.row, span.column);
    const Values update = step_moments(job, span, counter);
    Values values = load_master(job, span);
    FP8_EACH (i, WIDTH) values.x[i] = values.x[i] * job.decay - update.x[i] * job.lr;
    trim(values, span.width);
    if (job.has_full_master()) {
        const Stored master = encode(values, job.master, scale_of(values, job.master), {counter, MASTER_DRAW});
        if (!job.amax) put(job.master, span, master);
        values = decode(master, job.master);
        trim(values, span.width);
    }
    return values;
}

FP8_DEVICE void store_weight(const AdamW& job, Span span, Values values, Amax square) {
    const Stochastic rounding{job.noise.counter(span.row, span.column), MASTER_DRAW};
    const float scale = scale_of(values, job.written, square);
    const Stored weight =
        job.master.data ? encode(values, job.written, scale) : encode(values, job.written, scale, rounding);
    put(job.written, span, weight);
    if (!job.has_residual()) return;
    const Format format = job.written.format;
    const Values coarse = coarse_values(weight, format);
    const float inverse = 1 / scale;
    FP8_EACH (i, WIDTH) {
        const float per_spacing = float_of(((254 + 3u) << 23) - binade(coarse.x[i], format));
        const float exact = (values.x[i] * inverse - coarse.x[i]) * per_spacing * RESIDUAL_STEPS;
        values.x[i] = floorf(fmaf(float(rounding.draw(i) >> 16), 1.0f / 65536, exact));
    }
    saturate(values, largest(INT8));
    put(job.master, span, pack(values, INT8, 1));
}

__global__ void __launch_bounds__(THREADS, 2) adamw(const AdamWMany many) {
    constexpr int SLOTS = THREADS / TILE_LANES;
    const Share& share = own_share(many);
    const AdamW& job = share.job;
    if (job.factors[0] == 0) return raise_amax(job.amax, 0);
    Amax amax = 0;
#pragma unroll 1
    for (int slot = threadIdx.x / TILE_LANES; slot < EDGE; slot += SLOTS) {
        const Values values = step(job, span_of_slot(share, slot));
        amax = larger(amax, amax_of(values));
        SharedSquare::set_row(slot, values);
    }
    amax = block_amax(amax, SharedSquare::slots());  // after this barrier no thread reads the weight's old scale
    if (job.amax) return raise_amax(job.amax, amax);
#pragma unroll 1
    for (int slot = threadIdx.x / TILE_LANES; slot < EDGE; slot += SLOTS)
        store_weight(job, span_of_slot(share, slot), SharedSquare::row(slot), amax);
}

}  // namespace

void run(const AdamWMany& many, Stream stream) {
    static_assert(SharedSquare::BYTES % sizeof(uint4) == 0);
    launch("adamw", adamw, many, many.table.pieces, THREADS, int(SharedSquare::BYTES + sizeof(Share)), stream);
}

void run(const AdamW& job, Stream stream) {
    const Matrix& weight = job.weight;
    const int64_t pieces = weight.block == SQUARE ? squares_of(weight) : blocks_for(tiles_of(weight), ADAMW_PIECE_TILES);
    run(AdamWMany{{nullptr, 1, pieces}, job, nullptr, false, {}}, stream);
}

}  // namespace fp8::cuda
