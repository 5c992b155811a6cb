import json
import re

import pytest

from megatron.fp8lm.config import parse
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.planning import main
from tests.fp8lm.planning.jobs import SMALL


def test_json_for_16384_gpus_is_all_that_is_printed(capsys, tmp_path):
    main(f"--preset gpt-175b --gpus 16384 --gpu h200 --network 200 --save {tmp_path}/a --no-save-optim --json".split())
    values = json.loads(capsys.readouterr().out)
    assert (values["device"], values["network_gbit_per_s"], values["layout"]["data"]) == ("h200", 200, 512)
    assert values["parameters"] == pytest.approx(174.6e9, rel=1e-3)
    assert values["checkpoint_bytes"] == 4 * values["parameters"]
    assert 6 * values["parameters"] / 32 < values["peak_memory_bytes"] < values["usable_memory_bytes"]
    assert values["wire_bytes"] == sum(values["wire_bytes_by_link"].values())
    assert not list(tmp_path.iterdir())


def test_the_text_says_what_does_not_fit_and_when_fp8_does_not_pay(capsys):
    main(f"{SMALL} --opt-level O4 --gpus 1 --gpu l4 --assume usable=0.001".split())
    out = capsys.readouterr().out
    assert re.search(r"weights +gradients +optimizer +activations +buffers +peak", out)
    for words in ("DOES NOT FIT", "projected", "note: blockwise GEMMs need", "warning: this model is too small"):
        assert words in out


def test_a_search_hands_back_flags_that_training_accepts(capsys):
    flags = (
        f"{SMALL} --global-batch-size 4 --tensor-model-parallel-size 2 --lr 1e-3 --train-iters 9 --mock-data".split()
    )
    main([*flags, "--gpus", "2", "--search", "--json"])
    values = json.loads(capsys.readouterr().out)
    assert values["flags"] == values["layouts"][0]["flags"] == ["--pipeline-model-parallel-size", "1"]
    assert parse(flags + values["flags"], 2).training.recompute_granularity is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpus 0", "--gpus: the least is 1"),
        ("--gpus 1000000", "the most is 131072"),
        ("--gpus 32768", "up to 16,384 data-parallel ranks"),
        ("--gpus 3 --tensor-model-parallel-size 2", "needs a multiple of 2 ranks"),
        ("--gpu h1000", "unknown GPU 'h1000': choose from a100"),
        ("--network nan", "give Gbit/s"),
        ("--assume fp8=2", "at most 1"),
        ("--assume speed=1", "a name from bf16"),
        ("--search", "need --gpus"),
        ("--search --largest --gpus 1", "not allowed with"),
        ("--distributed-backend gloo --gpu h100", "remove it, or --gpu"),
        ("--hiden-size 3", "did you mean --hidden-size"),
        ("--gpus 1 --search --seq-length 8192 --assume usable=0.001", "no layout fits"),
    ],
)
def test_mistakes_name_their_cause(flags, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        main(f"{SMALL} {flags}".split())


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ("llama3-8b --seq-length 131072 --global-batch-size 8", "attention, which stays in 16 bits"),
        ("gpt-125m", "this model is too small"),
    ],
)
def test_a_small_gain_is_given_its_real_cause_and_no_time_is_negative(job, cause, capsys):
    main(f"--preset {job} --opt-level O4 --gpus 8 --json".split())
    plan = json.loads(capsys.readouterr().out)
    assert cause in plan["notices"][-1] and min(plan["step_ms_by_part"].values()) >= 0
