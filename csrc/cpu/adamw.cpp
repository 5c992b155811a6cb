// One AdamW step on stored state. A tile is decoded, updated and encoded without leaving the first-level cache;
// a weight in squares waits for the rest of its square, whose amax sets its scale.
#include "adamw.h"

#include "threads.h"

namespace fp8::cpu {
namespace {

// A matrix of one row, for rounding a tile as `like` would store it without writing to `like`.
struct Scratch {
    char bytes[4 * EDGE];
    float scale;

    void round(const Matrix& like, int width, Tile& tile, const Rounding& rounding) {
        const Matrix m{bytes, 1, width, 0, like.format, like.block, &scale, 0, 0};
        trim_and_store(m, Span{0, 0, width}, tile, rounding);
        load(m, Span{0, 0, width}, tile);
    }
};

void load_master(const AdamW& job, const Span& span, Tile& values) {
    if (!job.master.data) return load(job.weight, span, values);
    load(job.master, span, values);
    Tile weight;
    if (job.has_residual()) {
        load(job.weight, span, 1.0f, weight);
        const Floats scale = all(*job.weight.scale_at(span.row, span.column));
        const bool integers = job.weight.format == INT8;
        FP8_UNROLL
        for (int i = 0; i < VECTORS; ++i) {
            const Floats coarse = weight.v[i], fine = values.v[i];
            values.v[i] = (integers ? with_residual<INT8>(coarse, fine) : with_residual<E4M3>(coarse, fine)) * scale;
        }
    } else if (job.weight.block == UNSCALED) {  // a weight that is no longer the master's rounding wins
        Tile rounded = values;
        Scratch scratch;
        scratch.round(job.weight, span.width, rounded, {});
        load(job.weight, span, weight);
        FP8_UNROLL
        for (int i = 0; i < VECTORS; ++i)
            values.v[i] =
                _mm256_blendv_ps(weight.v[i], values.v[i], _mm256_cmp_ps(rounded.v[i], weight.v[i], _CMP_EQ_OQ));
    }
}

// Steps a tile and stores its moments and its full master, unless only the amax is wanted. Leaves in `values` what
// the weight is to be rounded from, and returns their amax.
Amax step(const AdamW& job, const Span& span, Tile& values) {
    Tile grad, m, v, nonzero;
    load(job.grad, span, grad);
    load(job.exp_avg, span, m);
    load(job.exp_avg_sq, span, v);
    load_master(job, span, values);

    const Update update(job);
    const uint32_t counter = job.noise.counter(span.row, span.column);
    Draws m_draws, v_draws, value_draws;
    for (int i = 0; i < VECTORS; ++i) {
        if (job.stores_root()) v.v[i] *= v.v[i];
        update.moments(grad.v[i], m.v[i], v.v[i]);
        const Floats root = _mm256_sqrt_ps(v.v[i]);
        values.v[i] = values.v[i] * update.decay - update.movement(m.v[i], root);
        if (job.stores_root()) v.v[i] = root;
        nonzero.v[i] = either_nonzero(m.v[i], v.v[i]);
        m_draws.v[i] = hashes(counter, i);
        v_draws.v[i] = second_draws(m_draws.v[i]);
        value_draws.v[i] = master_draws(m_draws.v[i]);
    }

    if (!job.amax) {
        trim_and_store(job.exp_avg, span, m, {&m_draws});
        trim_and_store(job.exp_avg_sq, span, v, {&v_draws, &nonzero});
    }
    if (job.has_full_master() && job.amax) {
        Scratch scratch;
        scratch.round(job.master, span.width, values, {&value_draws});
    } else if (job.has_full_master()) {
        trim_and_store(job.master, span, values, {&value_draws});
        load(job.master, span, values);
    }
    values.trim(span.width);
    return amax_of(values);
}

void store_weight(const AdamW& job, const Span& span, const Tile& values, Amax amax) {
    if (job.has_full_master()) return store(job.written, span, values, amax);
    Draws draws;
    const uint32_t counter = job.noise.counter(span.row, span.column);
    FP8_UNROLL
    for (int i = 0; i < VECTORS; ++i) draws.v[i] = master_draws(hashes(counter, i));
    if (!job.master.data) return store(job.written, span, values, amax, {&draws});

    store(job.written, span, values, amax);
    Tile coarse;
    load(job.written, span, 1.0f, coarse);
    const Floats inverse = all(1 / *job.written.scale_at(span.row, span.column));
    const bool integers = job.written.format == INT8;
    const auto residual = [&](int i) FP8_LAMBDA {
        const Floats x = values.v[i] * inverse, nearest = coarse.v[i];
        const Floats exact = integers ? steps_between<INT8>(x, nearest) : steps_between<E4M3>(x, nearest);
        const Floats steps = rounded_steps(exact, hashes(counter, i));
        return _mm256_andnot_ps(is_nan(steps), _mm256_min_ps(_mm256_max_ps(steps, all(-127)), all(127)));
    };
    char* to = job.master.at(span.row, span.column);
    char padded[EDGE];
    encode<INT8>(Sink{span.width < EDGE ? padded : to, false}, residual, Nearest{});
    if (span.width < EDGE) memcpy(to, padded, span.width);
}

// Each tile takes the direct path if there is one and it accepts the tile.
struct Stepper {
    const AdamW& job;
    DirectStep direct;

    Amax update(const Span& span, Tile& values) const {
        const Amax amax = direct && span.width == EDGE ? direct(job, span, values) : DECLINED;
        return amax != DECLINED ? amax : step(job, span, values);
    }

    void finish(const Span& span, const Tile& values, Amax amax) const {
        if (span.width < EDGE || !store_e4m3_weight(job, span, values, amax)) store_weight(job, span, values, amax);
    }

    Amax tile(const Span& span) const {
        Tile values;
        const Amax amax = update(span, values);
        if (!job.amax) finish(span, values, amax);
        return amax;
    }

    Amax square(const Span& top, int height) const {
        Tile values[EDGE];
        Amax amax = 0;
        for (int r = 0; r < height; ++r) amax = larger(amax, update(top.down(r), values[r]));
        *job.written.scale_at(top.row, top.column) = scale_for(amax, job.written.format);
        for (int r = 0; r < height; ++r) finish(top.down(r), values[r], amax);
        return amax;
    }
};

}  // namespace

void run(const AdamW& job, Threads threads) {
    if (job.factors[0] == 0) return raise_amax(job.amax, 0);
    const Stepper stepper{job, direct_step(job)};
    if (job.weight.block == SQUARE && !job.amax)
        each_square(job.weight, threads, [&](const Span& top, int height) { return stepper.square(top, height); });
    else raise_amax(job.amax, each_tile(job.weight, threads, [&](const Span& span) { return stepper.tile(span); }));
}

}  // namespace fp8::cpu
