"""The trainer on a GPU against itself on the CPU. One case of each test also runs on the CPU, to keep it working."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.in_process import open_trainer
from fp8 import hardware
from megatron.fp8lm.model.attention import attend
from tests.fp8.measures import error, randn
from tests.training_runs import LLAMA, TINY, batches_for

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
GPT = f"{TINY} --bf16 --num-layers 2 --hidden-size 256 --num-attention-heads 2 --seq-length 128 --lr 1e-3"
RUNS = {
    **{level: f"--opt-level {level}" for level in ("O0", "O1", "O2", "O3", "O4")},
    "fp8 products alone": "--fp8-format e4m3 --fp8-output-proj",
    "tensorwise": "--opt-level O4 --fp8-recipe tensorwise --position-embedding-type rope",
    "delayed": "--opt-level O2 --fp8-format hybrid --fp8-recipe delayed",
    "llama": f"--opt-level O4 {LLAMA} --num-attention-heads 4 --ffn-hidden-size 704",
    "document masks": f"--opt-level O4 {LLAMA} --num-attention-heads 4 --reset-attention-mask",
    "muon": "--opt-level O4 --optimizer muon --muon-extra-scale-factor 0.2 --muon-nesterov",
    "nvfp4, then fp8": "--opt-level O4 --fp4-format e2m1 --fp4-four-over-six --fp4-remove-mean --fp4-until-iteration 2",
    "recomputed": "--opt-level O4 --no-master-residual --recompute-granularity full",
}


def curve(flags, backend):
    """Each step's loss and gradient norm, from the weights that the CPU's generator gives."""
    with open_trainer(f"{flags} --distributed-backend {backend}") as trainer:
        for entry in trainer.entries:
            values = trainer.model.declared[entry.name].initial_values(entry.name, 0, torch.device("cpu"))
            entry.slot.assign(values.to(trainer.topology.device))
        batches = batches_for(trainer)
        steps = [trainer.train_step(batches) for _ in range(4)]
    return [step.loss for step in steps], [step.grad_norm for step in steps]


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        pytest.param(f"{TINY} --num-layers 1 --opt-level O4", "gloo", id="cpu"),
        *(pytest.param(f"{GPT} {flags}", "nccl", id=name, marks=ON_GPU) for name, flags in RUNS.items()),
    ],
)
def test_training_steps_equal_the_cpus(flags, backend):
    (losses, norms), (expected_losses, expected_norms) = curve(flags, backend), curve(flags, "gloo")
    assert min(losses[1:]) < losses[0]
    assert losses == pytest.approx(expected_losses, rel=0.01)
    assert norms == pytest.approx(expected_norms, rel=0.1)


@pytest.mark.parametrize("flags", [pytest.param(RUNS[name], id=name, marks=ON_GPU) for name in ("O0", "O4")])
def test_a_step_multiplies_in_the_promised_precision_and_attends_in_a_fused_kernel(flags):
    with open_trainer(f"{GPT} {flags}") as trainer:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.train_step(batches_for(trainer))
        fp8 = "O0" not in flags and hardware.has_fp8_products(trainer.topology.device)
    calls = {event.key: event.count for event in profile.key_averages()}
    products = sum(count for name, count in calls.items() if name.startswith("aten::_scaled_mm"))
    assert products >= 3 * 4 * 2 * 4 if fp8 else not products  # of each linear layer, layer and micro-batch
    assert calls.keys() & {f"aten::_scaled_dot_product_{kind}_attention" for kind in ("flash", "cudnn")}


def attention_and_gradients(device, dtype, backend, heads, groups, batch, channels):
    """From views of one QKV product, as a layer passes them."""
    qkv = randn(160, batch, groups, heads // groups + 2, channels).bfloat16().to(device, dtype).requires_grad_()
    out = attend(*(part.flatten(2, 3) for part in qkv.split([heads // groups, 1, 1], 3)), 0.0, backend)
    return out.cpu(), torch.autograd.grad(out, qkv, randn(*out.shape, seed=1).to(out))[0].cpu()


@pytest.mark.parametrize(
    ("device", "backend", "groups"),
    [
        ("cpu", "auto", 2),
        *(pytest.param("cuda", *case, marks=ON_GPU) for case in itertools.product(("auto", "flash", "fused"), (4, 2))),
    ],
)
@pytest.mark.parametrize(("batch", "channels"), [(2, 64), (1, 128)])
def test_fused_attention_equals_the_unfused_in_fp32(device, backend, groups, batch, channels):
    expected = attention_and_gradients("cpu", torch.float32, "unfused", 4, groups, batch, channels)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]):  # a fallback would be an error
        actual = attention_and_gradients(device, torch.bfloat16, backend, 4, groups, batch, channels)
    assert max(map(error, actual, expected)) < 0.02


@pytest.mark.parametrize("flags", [pytest.param(f"{GPT} --opt-level O4 --hidden-dropout 0.1", marks=ON_GPU)])
def test_the_command_resumes_bit_for_bit_in_deterministic_mode(flags, tmp_path):
    def losses(name, more):
        words = f"{flags} --deterministic-mode --train-iters 4 --log-interval 1 --eval-iters 1 {more}".split()
        command = [sys.executable, "-m", "megatron.fp8lm", "pretrain", *words, "--metrics-file", tmp_path / name]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-3000:]
        records = map(json.loads, (tmp_path / name).read_text().splitlines())
        return [(record["iteration"], record["lm_loss"]) for record in records if "lm_loss" in record]

    saved = tmp_path / "saved"
    whole = losses("whole", f"--save {saved} --save-interval 2 --async-save")
    (saved / "iter_0000004").rename(tmp_path / "later")
    (saved / "latest_checkpointed_iteration.txt").write_text("2")
    assert losses("resumed", f"--load {saved}") == whole[2:]
