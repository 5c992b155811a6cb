"""The native FP4 kernels against outside values: the estimator's check values, and ml_dtypes over all of BF16."""

from __future__ import annotations

import ml_dtypes
import torch

from benchmarks.runs import record
from fp8 import kernels
from fp8.fp4.kernels import fp4_estimate, fp4_pack
from fp8.fp4.packed import Packed
from fp8.qtensor import QTensor

# The slope at k = 5, by scaled weight: 0.2 at every point of the format, and the formula's values between.
SLOPES = (
    *((point, 0.2) for point in (0, 0.5, 1, 1.5, 2, 3, 4, 6)),
    *((0.1, 0.301), (0.2, 0.7248), (0.25, 3), (2.25, 0.3482), (4.9, 1.2619)),
)


def _under_unit_scales(values: torch.Tensor) -> Packed:
    packed = Packed.allocate(len(values), values.shape[1], values.device)
    packed.scale.fill_(1)
    fp4_pack(QTensor(values), packed.buffer, False, None, None, None)
    return packed


def rounding_mismatches(device: str) -> tuple[int, int]:
    """How many BF16 values round to other bits than in ml_dtypes, and of how many. E2M1 has no NaN to compare."""
    values = torch.arange(-32768, 32768, dtype=torch.int16).view(torch.bfloat16)
    values = values[~values.isnan()][None]
    expected = torch.from_numpy(values.float().numpy().astype(ml_dtypes.float4_e2m1fn).astype("float32"))
    ours = _under_unit_scales(values.to(device)).dequantize().cpu()
    return int((ours.view(torch.int32) != expected.view(torch.int32)).sum()), values.numel()


def slopes(weights: list[float], device: str) -> list[float]:
    scaled = torch.tensor([weights], device=device)
    grad = torch.ones_like(scaled)
    fp4_estimate(grad, QTensor(scaled), _under_unit_scales(scaled).buffer, 5.0)
    return grad[0].tolist()


def main() -> None:
    wrong, compared = rounding_mismatches("cpu")
    pairs = zip(SLOPES, slopes([weight for weight, _ in SLOPES], "cpu"), strict=True)
    results = {
        "kernels": kernels.describe("cpu"),
        "bf16_values": {"compared": compared, "rounded_otherwise": wrong},
        "slope": {weight: {"expected": expected, "measured": round(ours, 4)} for (weight, expected), ours in pairs},
    }
    record("fp4_values", results)


if __name__ == "__main__":
    main()
