import pytest
import torch

from fp8 import gpus, kernels
from fp8.formats import E4M3, Block
from fp8.kernels import producers
from fp8.kernels.arguments import Outputs
from fp8.kernels.gemm import scaled_matmul
from fp8.kernels.instructions import issue_slots
from fp8.qtensor import QTensor
from megatron.fp8lm.planning.cluster import Assumptions, Cluster
from megatron.fp8lm.planning.recorder import Outcomes, Recorder
from tests.fp8lm.planning.jobs import planned

AT_PEAK = Cluster(assumptions=Assumptions(bf16=1, memory=1, issue=1e9, kernel_us=0))


def matrix(rows, columns, dtype=torch.bfloat16):
    return torch.empty(rows, columns, dtype=dtype, device="meta")


def test_a_storage_counts_once_and_until_its_last_view_dies():
    with Recorder(Outcomes(AT_PEAK)) as recorder:
        for _ in range(2):  # the second time from remembered outcomes
            view = (matrix(10, 10) + 1).mul_(2)[:1]
            assert (recorder.live, recorder.peak) == (200, 400)
            del view
            assert recorder.live == 0


@pytest.mark.parametrize(
    ("work", "seconds"),
    [
        (lambda: matrix(4096, 4096) @ matrix(4096, 4096), 2 * 4096**3 / 989e12),
        (lambda: matrix(1, 4096) @ matrix(4096, 4096), 2 * 4096 * 4098 / 3350e9),
        (
            lambda: kernels.accumulate(QTensor(matrix(100, 100, torch.float32)), QTensor(matrix(100, 100)), None),
            (4 + 2 + 4) * 100 * 100 / 3350e9,
        ),
    ],
    ids=["bound by arithmetic", "bound by memory", "read and written"],
)
def test_an_operator_takes_the_longer_of_its_arithmetic_and_its_bytes(work, seconds):
    with Recorder(Outcomes(AT_PEAK)) as recorder:
        work()
        work()
    assert (recorder.launches, recorder.seconds) == (2, pytest.approx(2 * seconds))


def fp8_matrix(size, block):
    scales = {Block.TENSOR: (1, 1), Block.TILE: (size, size // 128), Block.SQUARE: (size // 128, size // 128)}
    return QTensor(matrix(size, size, E4M3.dtype), matrix(*scales[block], torch.float32), block)


@pytest.mark.parametrize(
    ("blocks", "share"),
    [((Block.TENSOR, Block.TENSOR), 0.5), ((Block.TILE, Block.SQUARE), 0.4), ((Block.TILE, Block.TILE), 0.3)],
)
def test_a_gemm_is_priced_by_its_scales(blocks, share):
    assumed = Assumptions(fp8=0.5, tiles_by_squares=0.8, tiles_by_tiles=0.6, memory=1e9, kernel_us=0)
    with Recorder(Outcomes(Cluster(assumptions=assumed))) as recorder:
        scaled_matmul(*(fp8_matrix(4096, block) for block in blocks), torch.bfloat16)
    assert recorder.seconds == pytest.approx(2 * 4096**3 / (1979e12 * share))


def test_a_kernel_is_bound_by_its_instructions_once_they_take_longer_than_its_bytes():
    def seconds(issue):
        with Recorder(Outcomes(Cluster(assumptions=Assumptions(memory=1, issue=issue)))) as recorder:
            kernels.transpose(matrix(4096, 4096, torch.uint8), matrix(4096, 4096, torch.uint8))
        return recorder.seconds

    assert seconds(1) == pytest.approx(2 * 4096**2 / 3350e9)
    slots = issue_slots("transpose", {"source": matrix(4096, 4096)})
    assert seconds(0.1) == pytest.approx(slots / (0.1 * 132 * 128 * 1.98e9), rel=0.01)


@pytest.mark.parametrize(("gpu", "flags", "unit"), [("b200", "", "mxfp8"), ("h100", "--optimize-for speed", "fp8")])
def test_a_recipes_gemms_are_of_its_own_kind(gpu, flags, unit):
    plan = planned(f"--opt-level O4 --global-batch-size 2 {flags}", 1, Cluster(gpus.named(gpu)))
    assert {name for name in plan.micro_batch.gpu if name.startswith("gemm_")} == {"gemm_bf16", f"gemm_{unit}"}


def test_a_small_launch_has_a_floor_and_a_guard_adds_two_kernels_to_one_launch():
    amax, bound, guard = (torch.empty(size, device="meta") for size in (1, 1, 3))
    for guard_or_none, kernels_run in ((None, 1), (guard, 3)):
        out = Outputs(fp8_matrix(128, Block.TENSOR), amax=amax, bound=bound, guard=guard_or_none)
        with Recorder(Outcomes(Cluster(assumptions=Assumptions(kernel_us=5, repairs=0)))) as recorder:
            producers.recast(QTensor(matrix(128, 128)), out)
        assert (recorder.launches, recorder.seconds) == (1, pytest.approx(kernels_run * 5e-6))


def test_a_group_is_as_fast_as_its_slowest_hop():
    cluster = Cluster(assumptions=Assumptions(links=1))
    assert [cluster.bytes_per_s(*job) / 1e9 for job in ((8, 32), (16, 32), (3, 6), (3, 24))] == [450, 50, 450, 50]
