from pathlib import Path

import pytest

from megatron.fp8lm.checkpoint.megatron_format.arguments import model_settings
from megatron.fp8lm.config.values import LayerPattern
from tests.fp8lm.command_lines import refusal, resolved

ROPE, YARN = "--position-embedding-type rope", "--position-embedding-type yarn"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--window-size 4096", "as in 4095,0"),
        ("--window-size 127,127", "as in 4095,0"),
        ("--window-attn-skip-freq 2", "needs --window-size"),
        ("--window-size 3,0 --window-attn-skip-freq [1]*999", "marks 999 layers"),
        ("--window-size 3,0 --window-rotary-base 100", "needs --position-embedding-type rope"),
        (f"{ROPE} --rotary-scaling-factor 4", "needs --position-embedding-type yarn"),
        (f"{YARN} --rotary-seq-len-interpolation-factor 2", "needs --position-embedding-type rope"),
        (f"{YARN} --yarn-beta-slow 64", "is below --yarn-beta-slow 64"),
        (f"{ROPE} --rope-type yarn", "--position-embedding-type yarn"),
        ("--qk-layernorm-across-heads", "needs --qk-layernorm"),
        ("--apply-wd-to-qk-layernorm", "needs --qk-layernorm"),
        ("--squared-relu --swiglu", "exclude each other"),
        ("--window-size 3,0 --transformer-impl transformer_engine", "--window-size 3,0 is built only in"),
        (f"{YARN} --transformer-impl transformer_engine", "yarn is built only in"),
    ],
)
def test_a_flag_that_could_not_take_effect_is_refused(flags, expected):
    assert expected in refusal(flags)


def test_both_of_megatrons_spellings_decay_the_norms_of_queries_and_keys():
    for flag in ("--apply-wd-to-qk-layernorm", "--no-weight-decay-cond-type apply_wd_to_qk_layernorm"):
        assert resolved(f"--qk-layernorm {flag}").optimizer.apply_wd_to_qk_layernorm


def test_a_pattern_of_layers_is_read_as_python_would_and_runs_no_code():
    assert LayerPattern()("([1]*2+[0])*2 + 1*[1]") == (1, 1, 0, 1, 1, 0, 1)
    for word in ("0", "[2]", "[[1]]", "[1]*[1]", "[1]+1", "[1]*10**12", "[1]*99999999999", "[exit()]", "[1"):
        with pytest.raises(ValueError, match=r"give a|the least"):
            LayerPattern()(word)


def test_a_stock_checkpoints_settings_are_taken():
    recorded = {"window_size": (127, 0), "window_attn_skip_freq": [1, 0], "qk_layernorm": True, "softmax_scale": None}
    assert model_settings(recorded, Path()) == recorded | {"window_attn_skip_freq": (1, 0)}
