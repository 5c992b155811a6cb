// The AdamW step with the levels' formats known at compile time, for whole tiles of finite values.
#include "adamw.h"
#include "normal.h"

namespace fp8::cpu {
namespace {

// A tile that is read: plain if FP32 or BF16, and otherwise scaled. A factor that overflows leaves no value finite.
template <Format F>
struct Reader {
    const char* tile;
    Floats factor;

    FP8_INLINE Reader(const Matrix& m, const Span& span)
        : tile(m.at(span.row, span.column)),
          factor(all(F <= BF16 ? 1 : *m.scale_at(span.row, span.column) * SHORTFALL<F>)) {}

    FP8_INLINE Pair operator[](int i) const {
        const Pair x = decode_pair<F>(tile, i);
        return F <= BF16 ? x : Pair{{x.v[0] * factor, x.v[1] * factor}};
    }
};

// A square is walked downwards, which the hardware does not foresee; any other weight along its rows.
template <Format F>
FP8_INLINE void prefetch_ahead(const AdamW& job, const Matrix& m, const Span& span) {
    constexpr int AHEAD = 4, TILE_BYTES = EDGE * bytes_of(F);
    const int64_t down = span.row % EDGE < EDGE - AHEAD ? AHEAD * m.stride : (AHEAD - EDGE) * m.stride + TILE_BYTES;
    prefetch_after<F>(m.at(span.row, span.column), job.weight.block == SQUARE ? down : AHEAD * TILE_BYTES);
}

// Stores a moment. `first` is the first moment if this is the second, which has a floor.
template <Format F, class Draw>
FP8_INLINE void store_moment(const Matrix& m, const Span& span, const Tile& tile, const Range& range, Amax amax,
                             Draw draw, const Tile* first = nullptr) {
    char* to = m.at(span.row, span.column);
    if constexpr (F == FP32) {
        if (!first || range.is_normal<F>(1)) return void(memcpy(to, &tile, sizeof tile));
    } else if (const float scale = scale_for(amax, F); range.is_normal<F>(scale)) {
        *m.scale_at(span.row, span.column) = scale;
        return encode_normal<F>(to, tile, scale, draw);
    }
    Draws draws;
    Tile nonzero;
    for (int i = 0; i < VECTORS; ++i) {
        draws.v[i] = draw(i);
        if (first) nonzero.v[i] = either_nonzero(first->v[i], tile.v[i]);
    }
    store(m, span, tile, amax, {&draws, first ? &nonzero : nullptr});
}

// Whether a plain weight is still the rounding of its master.
template <Format Master>
FP8_INLINE bool weight_agrees(const AdamW& job, const Span& span) {
    const Reader<Master> master(job.master, span);
    const auto value = [&](int i) FP8_LAMBDA { return master[i & ~1].v[i & 1]; };
    alignas(32) char rounded[4 * EDGE];
    if (job.weight.format == BF16) encode<BF16>(Sink{rounded, false}, value, Nearest{});
    else encode<FP32>(Sink{rounded, false}, value, Nearest{});
    return !memcmp(rounded, job.weight.at(span.row, span.column), EDGE * bytes_of(job.weight.format));
}

enum Values { IN_MASTER, IN_WEIGHT, IN_BOTH };  // where the FP32 values come from, and in format W

template <Format G, Format M, Format V, Values KEPT, Format W>
Amax step(const AdamW& job, const Span& span, Tile& values) {
    if (KEPT == IN_MASTER && job.weight.block == UNSCALED && !weight_agrees<W>(job, span)) return DECLINED;
    const Reader<G> grads(job.grad, span);
    const Reader<M> old_m(job.exp_avg, span);
    const Reader<V> old_v(job.exp_avg_sq, span);
    const Reader<W> old_values(KEPT == IN_MASTER ? job.master : job.weight, span);
    const char* residuals = KEPT == IN_BOTH ? job.master.at(span.row, span.column) : nullptr;
    const Update update(job);
    const uint32_t counter = job.noise.counter(span.row, span.column);
    prefetch_ahead<G>(job, job.grad, span);
    prefetch_ahead<M>(job, job.exp_avg, span);

    // Three loops, with other work beside the roots and the quotients: in one chain their latency sets the pace.
    Tile m, v, separate_roots;
    Tile& roots = V == E4M3 ? v : separate_roots;
    Draws hashed;
    Range m_range, v_range, range;
#pragma GCC unroll 2
    for (int i = 0; i < VECTORS; i += 2) {
        Pair g = grads[i], mean = old_m[i], square = old_v[i];
        FP8_UNROLL
        for (int j = 0; j < 2; ++j) {
            if (V == E4M3) square.v[j] *= square.v[j];
            update.moments(g.v[j], mean.v[j], square.v[j]);
            m.v[i + j] = mean.v[j], v.v[i + j] = square.v[j];
        }
    }
    prefetch_ahead<V>(job, job.exp_avg_sq, span);
    FP8_UNROLL
    for (int i = 0; i < VECTORS; ++i) {
        roots.v[i] = _mm256_sqrt_ps(v.v[i]);
        hashed.v[i] = hashes(counter, i);
        m_range.include(m.v[i]);
    }
    prefetch_ahead<W>(job, KEPT == IN_MASTER ? job.master : job.weight, span);
    if (KEPT == IN_BOTH) prefetch_ahead<INT8>(job, job.master, span);
#pragma GCC unroll 2
    for (int i = 0; i < VECTORS; i += 2) {
        Pair value = KEPT == IN_BOTH ? decode_pair<W>(old_values.tile, i) : old_values[i];
        FP8_UNROLL
        for (int j = 0; j < 2; ++j) {
            if (KEPT == IN_BOTH)
                value.v[j] = with_residual<W>(value.v[j], decode_pair<INT8>(residuals, i).v[j], SHORTFALL<W>) *
                             old_values.factor;
            values.v[i + j] = value.v[j] * update.decay - update.movement(m.v[i + j], roots.v[i + j]);
            v_range.include(v.v[i + j]);
            range.include(values.v[i + j]);
        }
    }
    const Amax m_amax = amax_of(m_range.most), v_amax = amax_of(v_range.most), amax = amax_of(range.most);
    if (larger(larger(m_amax, v_amax), amax) >= NEAR_OVERFLOW) return DECLINED;

    if (!job.amax) {
        store_moment<M>(job.exp_avg, span, m, m_range, m_amax, [&](int i) FP8_LAMBDA { return hashed.v[i]; });
        store_moment<V>(
            job.exp_avg_sq, span, v, v_range, v_amax, [&](int i) FP8_LAMBDA { return second_draws(hashed.v[i]); }, &m);
    }
    if constexpr (KEPT != IN_MASTER) {
        return amax;
    } else if constexpr (W == FP32) {
        if (!job.amax) memcpy(job.master.at(span.row, span.column), &values, sizeof values);
        return amax;
    } else {
        char unkept[2 * EDGE];
        char* master = job.amax ? unkept : job.master.at(span.row, span.column);
        const float scale = scale_for(amax, W);
        if (!job.amax) *job.master.scale_at(span.row, span.column) = scale;
        Ints lanes{};
        const auto draws = [&](int i) FP8_LAMBDA { return master_draws(hashed.v[i]); };
        const auto keep = [&](int i, Floats x) FP8_LAMBDA { lanes = raised(lanes, values.v[i] = x); };
        if (range.is_normal<W>(scale)) {
            encode_normal<W>(master, values, scale, draws, keep);
        } else {
            encode<W>(
                Sink{master, false}, [&](int i) FP8_LAMBDA { return values.v[i] * all(inverse_of_power(scale)); },
                draws);
            decode<W>(master, [&](int i, Floats x) FP8_LAMBDA { keep(i, x * all(scale)); });
        }
        return amax_of(lanes);
    }
}

template <Format G>
DirectStep step_for(const AdamW& job) {
    const auto tiles = [](const Matrix& m, Format f) { return m.format == f && m.block == TILE; };
    const Matrix &weight = job.weight, &master = job.master, &m = job.exp_avg, &v = job.exp_avg_sq;
    if (weight.is_plain(FP16)) return nullptr;
    if (m.is_plain(FP32) && v.is_plain(FP32)) {
        if (master.data) return master.is_plain(FP32) ? step<G, FP32, FP32, IN_MASTER, FP32> : nullptr;
        return weight.is_plain(FP32) ? step<G, FP32, FP32, IN_WEIGHT, FP32> : nullptr;
    }
    if (!tiles(m, E4M3)) return nullptr;
    if (tiles(v, FP16)) return tiles(master, FP16) ? step<G, E4M3, FP16, IN_MASTER, FP16> : nullptr;
    if (!tiles(v, E4M3)) return nullptr;
    if (job.has_residual())
        return weight.format == INT8 ? step<G, E4M3, E4M3, IN_BOTH, INT8> : step<G, E4M3, E4M3, IN_BOTH, E4M3>;
    if (master.data) return tiles(master, FP16) ? step<G, E4M3, E4M3, IN_MASTER, FP16> : nullptr;
    if (weight.format == INT8) return step<G, E4M3, E4M3, IN_WEIGHT, INT8>;
    return weight.format == E4M3 ? step<G, E4M3, E4M3, IN_WEIGHT, E4M3> : nullptr;
}

}  // namespace

DirectStep direct_step(const AdamW& job) {
    if (job.grad.is_plain(FP32)) return step_for<FP32>(job);
    if (job.grad.is_plain(BF16)) return step_for<BF16>(job);
    return job.grad.format == E4M3 && job.grad.block != UNSCALED ? step_for<E4M3>(job) : nullptr;
}

bool store_e4m3_weight(const AdamW& job, const Span& span, const Tile& values, Amax amax) {
    if (job.written.format != E4M3 || job.written.block == TILE) return false;
    const float inverse = 1 / *job.written.scale_at(span.row, span.column);
    if (!(float_of(amax) * __builtin_fabsf(inverse) <= largest(E4M3))) return false;
    const Sink weight{job.written.at(span.row, span.column), false};
    const auto scaled = [&](int i) FP8_LAMBDA { return values.v[i] * all(inverse); };
    const uint32_t counter = job.noise.counter(span.row, span.column);
    prefetch_ahead<E4M3>(job, job.written, span);
    if (!job.master.data) {
        encode<E4M3>(weight, scaled, [&](int i) FP8_LAMBDA { return master_draws(hashes(counter, i)); });
    } else if (!job.has_residual()) {
        encode<E4M3>(weight, scaled, Nearest{});
    } else {
        prefetch_ahead<INT8>(job, job.master, span);
        Tile lacking;  // in the residual's steps
        const auto noted = [&](int i) FP8_LAMBDA {
            // Rounds by adding and subtracting a number whose last place is x's spacing.
            const Floats x = scaled(i), unit = binade<E4M3>(x), magic = all(0x1.8p20f);
            lacking.v[i] = steps_between<E4M3>(x, _mm256_fnmadd_ps(unit, magic, _mm256_fmadd_ps(unit, magic, x)));
            return x;
        };
        encode<E4M3>(weight, noted, Nearest{});
        const auto residual = [&](int i) FP8_LAMBDA { return rounded_steps(lacking.v[i], hashes(counter, i)); };
        encode<INT8>(Sink{job.master.at(span.row, span.column), false}, residual, Nearest{});
    }
    return true;
}

}  // namespace fp8::cpu
