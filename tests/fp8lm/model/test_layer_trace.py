import pytest
import torch

from benchmarks.speed.layer_trace import LEVELS, UNIT, Counting, fused_bf16, trace

BASELINE = fused_bf16().moved


@pytest.mark.parametrize("name", LEVELS)
def test_a_gpt_7b_layer_moves_fewer_bytes_than_fused_bf16_and_never_waits(name):
    traffic = trace(LEVELS[name])
    assert traffic.waits == 0
    assert traffic.moved.total() < BASELINE.total()
    assert traffic.launches.total() <= 90
    seen = {kind: traffic.launches[kind] for kind in ("scaled_mm_v2", "transpose", "accumulate")}
    # Under a predicted scale, what a norm's kernel wrote is transposed as bytes too. O4 rebuilds two of those three.
    of_norms = 0 if name.split()[1] in ("blockwise", "tensorwise") else 1 if "O4" in name else 3
    assert seen == {"scaled_mm_v2": 12, "transpose": 4 + of_norms, "accumulate": 12}


def test_our_own_bf16_layer_is_as_lean_as_the_fused_baseline():
    traffic = trace("--opt-level O0")
    products = sum(traffic.moved[kind] for kind in ("mm", "addmm", "add_product"))
    assert products == pytest.approx(BASELINE["products"], rel=1e-3)
    assert traffic.waits == 0 and traffic.moved.total() < 1.03 * BASELINE.total()


def test_the_count_sees_bytes_and_waits():
    x = torch.empty(UNIT, dtype=torch.bfloat16, device="meta")
    with Counting() as counting:
        y = (x + x[:1].expand(UNIT)).float().view(-1, 2)
        y.mul_(2), y[0, 0].item(), torch.ones(3).to("meta")
    assert counting.traffic.moved == {"add": 4 * UNIT + 2, "to_copy": 6 * UNIT, "mul": 8 * UNIT}
    assert counting.traffic.waits == 2
