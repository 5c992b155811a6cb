// Norms of rows as narrow as an attention head, for QK-norm. A block to a row would leave most of each warp idle, so
// here a team of 8 or 16 lanes takes a row, and sums along it without a barrier.
#include "rows.cuh"

namespace fp8::cuda {
namespace {

using M = Machine<true>;
using F = Formulas<M>;

template <int LANES>
FP8_DEVICE int64_t own_team() {
    return int64_t(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
}

// Empty beyond the last row.
template <int LANES>
FP8_DEVICE Span team_span(const Matrix& m, int64_t row) {
    return span_in(m, row, threadIdx.x % LANES / TILE_LANES * EDGE);
}

template <int LANES>
__global__ void __launch_bounds__(THREADS) head_norm(AddNorm job) {
    know_plain<true>(job.source), know_plain<true>(job.target);
    know_plain<true>(job.norm.gain), know_plain<true>(job.norm.bias);
    know(job.saved, E4M3, TILE);
    const Span span = team_span<LANES>(job.source, own_team<LANES>());
    M::Values v = M::read(job.source, span);
    M::trim(v, span);
    float mean = 0, squares = 0;
    if (job.norm.centred) {
        FP8_EACH (i, WIDTH) mean += v[i];
        mean = sum_across<LANES>(mean) / float(job.source.columns);
    }
    FP8_EACH (i, WIDTH) squares = fmaf(v[i] - mean, v[i] - mean, squares);
    const float variance = sum_across<LANES>(span.width ? squares : 0.0f) / float(job.source.columns);
    const float inverse = 1 / sqrtf(variance + job.norm.eps);
    if (span.width && !span.column)
        job.norm.statistics[2 * span.row] = mean, job.norm.statistics[2 * span.row + 1] = inverse;
    if (job.saved.data) M::write(job.saved, span, v);
    F::normalize(v, job.norm, span, mean, inverse);
    M::write(job.target, span, v);
}

// A team takes a group of rows. All teams go round as often as the longest group needs, because they share shuffles.
template <int LANES>
__global__ void __launch_bounds__(THREADS, 2) head_norm_backward(NormBackward job) {
    know_plain<true>(job.grad), know_plain<true>(job.total), know_plain<true>(job.norm.gain);
    const int64_t group = own_team<LANES>(), rows = job.source.rows, columns = job.source.columns;
    const int64_t begin = job.first_row(group), end = group < job.groups ? job.first_row(group + 1) : begin;
    const int64_t longest = (rows + job.groups - 1) / job.groups;
    Values gain_sums{}, bias_sums{};
#pragma unroll 1
    for (int64_t row = begin; row < begin + longest; ++row) {
        const Span span = team_span<LANES>(job.source, row < end ? row : rows);
        const Span next = team_span<LANES>(job.source, row + 1 < end ? row + 1 : rows);
        prefetch(job.grad, next), prefetch(job.source, next);
        const float* statistics = job.norm.statistics + (row < end ? 2 * row : 0);
        const float inverse = statistics[1];
        M::Values g = M::read(job.grad, span), x = M::read(job.source, span);
        F::standardize(x, statistics[0], inverse);
        M::trim(g, span), M::trim(x, span);
        FP8_EACH (i, WIDTH) gain_sums.x[i] = fmaf(g[i], x[i], gain_sums.x[i]), bias_sums.x[i] += g[i];
        F::apply_gain(g, job.norm, span);
        float along_one = 0, along_x = 0;
        FP8_EACH (i, WIDTH) along_one += g[i], along_x = fmaf(g[i], x[i], along_x);
        along_one = job.norm.centred ? sum_across<LANES>(along_one) / float(columns) : 0.0f;
        along_x = sum_across<LANES>(along_x) / float(columns);
        FP8_EACH (i, WIDTH) g[i] = fmaf(x[i], -along_x, g[i] - along_one) * inverse;
        M::write(job.total, span, g);
    }
    Matrix plane{reinterpret_cast<char*>(job.sums), job.groups, columns, 4 * columns, FP32, UNSCALED};
    put(plane, team_span<LANES>(plane, group), pack(gain_sums, FP32, 1));
    if (job.planes == 1) return;
    plane.data += plane.rows * plane.stride;
    put(plane, team_span<LANES>(plane, group), pack(bias_sums, FP32, 1));
}

int lanes_for(const Matrix& m) { return m.columns <= EDGE ? TILE_LANES : 2 * TILE_LANES; }

}  // namespace

bool launched_by_head(const AddNorm& job, Stream stream) {
    if (job.source.columns > 2 * EDGE || job.addend.data || job.amax) return false;
    if (!job.target.data || job.target.block != UNSCALED) return false;
    const int lanes = lanes_for(job.source);
    launch("add_norm", lanes == TILE_LANES ? head_norm<TILE_LANES> : head_norm<2 * TILE_LANES>, job,
           blocks_for(job.source.rows, THREADS / lanes), THREADS, 0, stream);
    return true;
}

bool launched_by_head(const NormBackward& job, Stream stream) {
    if (job.source.columns > 2 * EDGE || job.residual.data || job.dropout.threshold) return false;
    if (job.target.data || job.amax || job.planes > 2) return false;
    const int lanes = lanes_for(job.source);
    launch("norm_backward", lanes == TILE_LANES ? head_norm_backward<TILE_LANES> : head_norm_backward<2 * TILE_LANES>,
           job, blocks_for(job.groups, THREADS / lanes), THREADS, 0, stream);
    return true;
}

}  // namespace fp8::cuda
