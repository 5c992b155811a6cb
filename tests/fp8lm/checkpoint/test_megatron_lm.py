"""Megatron-LM's own training loop as the oracle. `benchmarks.megatron_lm.parity` runs more layouts."""

import pytest

from benchmarks.experts import parity as experts
from benchmarks.megatron_lm import parity
from benchmarks.megatron_lm.launcher import has_megatron_lm
from tests import workers

pytestmark = pytest.mark.skipif(not has_megatron_lm(), reason="only megatron-core 0.21's wheel has the training loop")

PARALLELISMS = ("data", "tensor", "pipeline")
O0, O4, WITHOUT_MOMENTS = "--opt-level O0", "--opt-level O4", "--no-load-optim"
ROUND_TRIPS = {"default_layout": (O0, O4, WITHOUT_MOMENTS), "fully_reshardable": (O0,), "experts": (O0,)}


def _measure(folder):
    data = parity.write_bytes_corpus(folder)
    results = {name: parity.same_start(folder, data, parity.SAME_START[name]) for name in PARALLELISMS}
    for name, variants in ROUND_TRIPS.items():
        results[name] = parity.round_trip(folder / name, data, parity.ROUND_TRIPS[name], variants)
    results["experts in FP32"] = experts.against_megatron_lm(experts.MODELS["sigmoid"], steps=5)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """In a process of its own, which imports Megatron-LM once and forks every rank."""
    return workers.run(1, _measure, tmp_path_factory.mktemp("oracle"), join=False, timeout=900)[0]


@pytest.mark.parametrize("parallelism", PARALLELISMS)
def test_fp32_losses_are_megatrons_for_twenty_steps(results, parallelism):
    result = results[parallelism]
    assert result["last_loss"] < result["first_loss"] - 0.5
    assert result["largest_difference"] < 1e-5


@pytest.mark.parametrize(
    ("name", "level", "gap"),
    [
        ("default_layout", O0, 1e-3),
        ("default_layout", O4, 1e-2),
        ("fully_reshardable", O0, 1e-3),
        ("experts", O0, 1e-3),
    ],
)
def test_a_run_that_changes_hands_twice_follows_the_uninterrupted_one(results, name, level, gap):
    assert results[name][level]["taken_over"] < gap
    assert results[name][level]["given_back"] < gap


def test_a_mixtures_losses_and_gradient_norms_are_megatrons_under_expert_parallelism(results):
    assert max(results["experts in FP32"].values()) < 1e-5


def test_the_comparison_would_notice_lost_moments(results):
    assert results["default_layout"][WITHOUT_MOMENTS]["taken_over"] > 2e-3
