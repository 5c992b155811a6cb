import warnings

import pytest
import torch
from torch import nn

import fp8
from tests.fp8.models import Tiny, build


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def beside_a_layer(part):
    return nn.ModuleDict({"blocks": nn.ModuleList([part]), "out": nn.Linear(8, 8), "words": nn.Embedding(999, 8)})


def stacked():
    return nn.ParameterDict({"experts": nn.Parameter(torch.ones(3, 8, 8))})


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (stacked, r"^75% .* three or more dimensions.*\(blocks\.\*\.experts\)"),
        (lambda: Scaled(8, 8), r"^50% .* their own forward \(blocks\.\*\.weight\)"),
        (lambda: nn.MultiheadAttention(8, 2), r"^80% .* nn\.MultiheadAttention.*in_proj_weight.*out_proj\.weight"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "parametrised"),
        (lambda: nn.Conv1d(8, 8, 3), "^75% .* convolutions"),
        (lambda: nn.GRU(8, 8), r"belong to no nn\.Linear"),
    ],
)
def test_a_large_share_out_of_fp8_is_named_with_its_reason(part, message):
    with pytest.warns(UserWarning, match=message):
        model, _ = build("O2", beside_a_layer(part()))
    assert "not in FP8: " in fp8.describe(model)


def test_small_shares_excluded_modules_and_levels_without_fp8_gemms_pass_in_silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert "not in FP8" not in fp8.describe(build("O2", Tiny(tied=False), exclude=["up"])[0])
        build("O2", beside_a_layer(Scaled(2, 2)))
        build("O2", beside_a_layer(stacked()), exclude=["blocks"])
        build("O0", beside_a_layer(stacked()))


def test_predicted_scales_without_our_optimizer_are_named():
    with pytest.warns(UserWarning, match="each operand is measured"):
        fp8.initialize(Tiny(), scaling="delayed")
