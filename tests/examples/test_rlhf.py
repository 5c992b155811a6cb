import json

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("trl")

import transformers

from benchmarks.fine_tuning.rlhf import PAPER_SAVINGS, compare, condensed
from benchmarks.fine_tuning.rlhf_control import spread
from examples.rlhf import cpu_products
from examples.rlhf.__main__ import main
from examples.rlhf.preferences import Pair, prompts_of, read_pairs, split
from tests.fp8.measures import error, randn
from tests.fp8.pretrained import create, preferences, saved

RECORD = '{"prompt": "a", "chosen": "b", "rejected": "c"}'


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rlhf")
    (folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in preferences()))
    return folder, saved(create(hidden_size=64, intermediate_size=64), folder / "base")


def command(inputs, output, *flags):
    folder, base = inputs
    sizes = ["--steps", "12", "--lr", "1e-2", "--completion-tokens", "3", "--held-out", "0.25"]
    return [str(folder / "pairs.jsonl"), "--output", str(output), "--policy", base, *sizes, *flags]


def test_the_reward_rises_at_o4_as_in_bf16_in_less_memory(inputs, tmp_path, capsys):
    reward = ["--reward-base", inputs[1], "--reward-epochs", "2", "--reward-lr", "3e-3"]
    assert main(command(inputs, tmp_path / "O4", *reward)) == 0
    reused = command(inputs, tmp_path / "O0", "--opt-level", "O0", "--reward-model", str(tmp_path / "O4" / "reward"))
    assert main(reused) == 0
    baseline, run = (json.loads((tmp_path / level / "report.json").read_text()) for level in ("O0", "O4"))
    assert run["reward_model"]["accuracy"] == 1
    gains = [report["held_out"]["gain"] for report in (baseline, run)]
    assert all(gain["mean"] > 3 * gain["standard_error"] > 0 for gain in gains)
    assert gains[1]["mean"] == pytest.approx(gains[0]["mean"], rel=0.3)
    assert condensed(run)["kl_a_token_in_last_five_steps"] > 0 == run["steps"][0]["kl"]

    count = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "O4" / "policy").num_parameters()
    held = baseline["bytes"]
    assert (held["weights"]["policy"], held["weights"]["reference"]) == (2 * count, 2 * count)
    assert held["optimizer"] == 12 * count
    assert run["bytes"]["optimizer"] > 3 * count and run["bytes"]["weights"]["reference"] > count
    assert all(compare(baseline, run)["percent_less_memory"][part] >= least for part, least in PAPER_SAVINGS)

    assert main(reused) == 2 and "holds a finished run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reward-model", "BASE"], "is not a reward model"),
        (["--reward-base", "BASE/none"], "cannot load"),
        (["--reward-base", "BASE", "--prompt-tokens", "2"], "0 training prompts of at most 2 tokens"),
        (["--reward-base", "BASE", "--held-out", "0.01"], "0 held-out prompts"),
        (["--reward-base", "BASE", "--completion-tokens", "30"], "add up to 44"),
    ],
)
def test_a_mistake_is_named_before_any_training(inputs, flags, message, tmp_path, capsys):
    assert main(command(inputs, tmp_path, *(flag.replace("BASE", inputs[1]) for flag in flags))) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--generations", "1"], "must be above 1"),
        (["--lr", "nan"], "must be above 0"),
        (["--reward-model", "x", "--reward-lr", "1e-4"], "--reward-lr has no effect"),
    ],
)
def test_bad_flags_are_refused(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["pairs.jsonl", "--output", "out", *flags])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "not JSON"),
        (b"\xff", "not UTF-8"),
        (b"[]", "a record must be a JSON object"),
        (b'{"prompt": "a", "chosen": "b"}', "'rejected' must be a string"),
        (b'{"instruction": "a", "input": 1, "chosen": "b", "rejected": "c"}', "'input' must be a string"),
        (b'{"prompt": "a", "chosen": "b", "rejected": "b "}', "'chosen' and 'rejected' are the same"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(line, message, tmp_path, capsys):
    path = tmp_path / "pairs.jsonl"
    path.write_bytes(RECORD.encode() + b"\n\n" + line)
    assert main([str(path), "--output", str(tmp_path / "out")]) == 2
    assert f"{path}:3: {message}" in capsys.readouterr().err


def test_a_bom_crlf_and_blank_lines_read_like_a_clean_file(tmp_path):
    second = '{"instruction": "a", "input": "x\u2028y", "chosen": "b", "rejected": "c"}'
    (tmp_path / "pairs").write_bytes(f"\ufeff{RECORD}\r\n \r\n{second}\r\n".encode())
    assert read_pairs(tmp_path / "pairs") == [Pair("Q: a\nA:", " b", " c"), Pair("Q: a x\u2028y\nA:", " b", " c")]


def test_spread_masters_round_to_the_weights_that_they_came_from():
    weights = torch.cat([randn(4096), torch.tensor([0.0, 1.0, -2.0])]).bfloat16()
    masters = spread(weights, torch.Generator().manual_seed(0))
    assert torch.equal(masters.bfloat16(), weights) and (masters != weights).float().mean() > 0.99


def test_no_prompt_is_both_trained_on_and_held_out():
    pairs = [Pair(str(index % 20), str(index), "") for index in range(60)]
    trained, held = split(pairs, 0.25)
    assert (len(trained), len(held)) == (45, 15) and not set(prompts_of(trained)) & set(prompts_of(held))


def test_bf16_products_through_fp32_agree_with_pytorchs(monkeypatch):
    def results():
        x, w = randn(2, 2, 8, 16).bfloat16().requires_grad_(), randn(16, 16, seed=1).bfloat16().requires_grad_()
        y = F.scaled_dot_product_attention(x, F.linear(x, w, w[0]), x, is_causal=True)
        tile = torch.zeros(16, 20, dtype=torch.bfloat16)
        torch.mm(w.detach(), w.detach(), out=tile[:, :16])
        return y, tile, *torch.autograd.grad((y @ y.mT).float().square().sum(), (x, w))

    def counted(name, *rest, **keywords):
        called.add(name)
        return through_fp32(name, *rest, **keywords)

    called, through_fp32 = set(), cpu_products._through_fp32
    monkeypatch.setattr(cpu_products, "cpu_multiplies_bf16", lambda: False)
    monkeypatch.setattr(cpu_products, "_through_fp32", counted)
    with cpu_products.bf16_through_fp32():
        ours = results()
    assert len(called) == 6
    called.clear()
    for actual, expected in zip(ours, results(), strict=True):
        assert actual.dtype == torch.bfloat16 and error(actual, expected) < 0.02
    assert not called
