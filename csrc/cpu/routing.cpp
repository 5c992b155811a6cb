// Moving tokens to their experts and back.
#include "../routing.h"

#include "threads.h"

namespace fp8::cpu {
namespace {

// `swapped` has each lane's partner, and `HIGH` marks the second lane of each pair.
template <int HIGH>
FP8_INLINE Floats butterfly(Floats x, Floats swapped) {
    return _mm256_blend_ps(x + swapped, swapped - x, HIGH);
}

void transform(Tile& tile, int width) {
    for (Floats& x : tile.v) {
        if (width > 1) x = butterfly<0xAA>(x, _mm256_permute_ps(x, 0xB1));
        if (width > 2) x = butterfly<0xCC>(x, _mm256_permute_ps(x, 0x4E));
        if (width > 4) x = butterfly<0xF0>(x, _mm256_permute2f128_ps(x, x, 1));
    }
    for (int distance = 1; 8 * distance < width; distance *= 2)
        for (int pair = 0; pair < VECTORS; pair += 2 * distance)
            for (int i = pair; i < pair + distance; ++i) {
                const Floats low = tile.v[i], high = tile.v[i + distance];
                tile.v[i] = low + high, tile.v[i + distance] = low - high;
            }
}

}  // namespace

void run(const Permute& job, Threads threads) {
    const Matrix &from = job.source, &to = job.target;
    const size_t bytes = to.columns * bytes_of(to.format);
    share(to, to.rows, threads, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
            const int64_t origin = job.origin(row);
            if (origin < 0) memset(to.at(row, 0), 0, bytes);
            else memcpy(to.at(row, 0), from.at(origin, 0), bytes);
            for (int64_t column = 0; to.block == TILE && column < to.columns; column += EDGE)
                *to.scale_at(row, column) = origin < 0 ? Permute::scale_of_zeros() : *from.scale_at(origin, column);
        }
        return Amax{};
    });
}

void run(const Combine& job, Threads threads) {
    each_tile(job.target, threads, [&](const Span& span) {
        Tile total{}, addend;
        for (int64_t term = 0; term < job.count; ++term) {
            const int64_t origin = job.origin(span.row, term);
            if (origin < 0) continue;
            prefetch(job.source, origin, span.column + 2 * EDGE);
            load(job.source, {origin, span.column, span.width}, addend);
            const Floats weight = all(job.weight(span.row, term));
            FP8_UNROLL
            for (int i = 0; i < VECTORS; ++i) total.v[i] += addend.v[i] * weight;
        }
        if (job.hadamard > 1) transform(total, job.hadamard);
        for (Floats& x : total.v) x *= all(job.multiplier);
        trim_and_store(job.target, span, total);
        return Amax{};
    });
}

void run(const GateBackward& job, Threads threads) {
    const Matrix& m = job.grad;
    share(m, m.rows, threads, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
            const Floats gate = all(job.gates[row]);
            Floats sums[4] = {};
            for (int64_t column = 0; column < m.columns; column += EDGE) {
                const Span span{row, column, extent(m.columns, column)};
                Tile grad, values;
                load(m, span, grad), load(job.values, span, values);
                FP8_UNROLL
                for (int i = 0; i < VECTORS; ++i) {
                    sums[i % 4] = _mm256_fmadd_ps(grad.v[i], values.v[i], sums[i % 4]);
                    grad.v[i] *= gate, values.v[i] *= gate;
                }
                store(m, span, grad, 0), store(job.values, span, values, 0);
            }
            const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
            job.out[row] = ((sum[0] + sum[1]) + (sum[2] + sum[3])) + ((sum[4] + sum[5]) + (sum[6] + sum[7]));
        }
        return Amax{};
    });
}

}  // namespace fp8::cpu
