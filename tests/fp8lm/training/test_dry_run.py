import re

import pytest

from megatron.fp8lm.cli import main

FULL_SIZE = {  # GPUs, vocabulary, level, parameters
    "gpt-125m": (8, 50257, "O4", 123.7e6),
    "gpt-175b": (128, 50257, "O3", 174.6e9),
    "llama3-8b": (8, 128256, "O2 --fp8-recipe delayed", 8.030e9),
}


@pytest.mark.parametrize("preset", FULL_SIZE)
def test_a_full_size_preset_traces_a_step_on_its_first_and_last_stage(preset, capsys):
    gpus, vocabulary, level, parameters = FULL_SIZE[preset]
    flags = f"--preset {preset} --opt-level {level} --dry-run --gpus {gpus}"
    assert (
        main(["pretrain", *f"{flags} --mock-data --tokenizer-type NullTokenizer --vocab-size {vocabulary}".split()])
        == 0
    )
    out = capsys.readouterr().out
    assert int(re.search(r"model +([\d,]+) parameters", out)[1].replace(",", "")) == pytest.approx(parameters, rel=2e-3)
    traced = re.findall(r"traced a step on pipeline stage (\d+) of (\d+)", out)
    assert traced == ([("1", "4"), ("4", "4")] if preset == "gpt-175b" else [("1", "1")])
