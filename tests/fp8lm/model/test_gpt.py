import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.loss.plain_gpt import worst_difference
from fp8.parameter.tensors import Weight
from tests.training_runs import LLAMA, VOCABULARY, assemble, batches_for, pieces, trainer_for

ARCHITECTURES = {
    "GPT-2": "--openai-gelu --max-position-embeddings 32",
    "the paper's GPT": "--position-embedding-type rope",
    "Llama": LLAMA,
    "odd options": "--position-embedding-type rope --rotary-percent 0.5 --rotary-base 500 --apply-layernorm-1p "
    "--kv-channels 24 --disable-bias-linear --add-qkv-bias --attention-backend unfused",
}


def gradients(flags, prepare=lambda trainer: None):
    with trainer_for(f"--num-layers 2 {flags}") as trainer:
        prepare(trainer)
        batch = next(batches_for(trainer))
        (trainer.model.chunks[0](batch.tokens, batch.labels, batch.loss_mask) / 3).backward()
        return {entry.name: entry.slot.grad.matrix.dequantize() for entry in trainer.entries}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_twenty_fp32_steps_match_plain_pytorch(architecture):
    from megatron.fp8lm.training.summary import count_parameters

    flags = f"{ARCHITECTURES[architecture]} --num-layers 2 --lr-decay-style constant --lr 1e-3"
    with trainer_for(flags) as trainer:
        whole = assemble([pieces(trainer)]).values()
        assert count_parameters(trainer.config.model, VOCABULARY) == sum(values.numel() for values in whole)
        assert worst_difference(trainer, batches_for(trainer), 20) < 1e-4


@pytest.mark.parametrize("architecture", ["GPT-2", "Llama"])
@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--bf16", 0.02),
        ("--fp16", 0.005),
        ("--bf16 --opt-level O2", 0.13),
        ("--bf16 --opt-level O4 --fp8-output-proj", 0.16),
    ],
)
def test_low_precision_gradients_are_close_to_fp32(architecture, flags, error):
    exact, rounded = (gradients(f"{ARCHITECTURES[architecture]} {extra}") for extra in ("", flags))
    for name, grad in exact.items():
        assert 0 < (rounded[name] - grad).norm() / grad.norm() < error, name


def test_chunking_the_head_changes_no_gradient_and_bounds_the_logits():
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.dim() == 2 and out.shape[1] == 384 and len(out) != 64:
                self.rows = max(self.rows, len(out))
            return out

    def chunked(trainer):
        trainer.model.chunks[0].output_layer.chunk_tokens = 5

    with Largest() as largest:
        in_chunks = gradients("", chunked)
    assert largest.rows == 5
    torch.testing.assert_close(in_chunks, gradients(""), rtol=1e-4, atol=1e-5)


class _Products(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


def _saved_bytes_and_flops(flags):
    with trainer_for(f"--bf16 --hidden-size 128 --num-layers 1 {flags}") as trainer:
        layer, saved = trainer.model.chunks[0].decoder.layers[0], {}

        def note(tensor):
            if not isinstance(tensor, torch.nn.Parameter):
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        x = torch.randn(16, 8, 128, dtype=torch.bfloat16, requires_grad=True)
        with _Products() as products, torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            y, _ = layer(x)
            size = sum(saved.values())
            y.sum().backward()
        return size, products.flops


@pytest.mark.parametrize("flags", ["", f"{LLAMA} --ffn-hidden-size 384"])
def test_o4_saves_under_six_tenths_of_the_activations_and_recomputes_no_product(flags):
    (wide, wide_flops), (compact, compact_flops) = (
        _saved_bytes_and_flops(f"{flags} --opt-level {o}") for o in ("O0", "O4")
    )
    assert compact < 0.6 * wide
    assert compact_flops == wide_flops > 0


def test_first_and_last_layers_can_stay_in_bf16():
    with trainer_for("--bf16 --opt-level O4 --first-last-layers-bf16") as trainer:
        layers = trainer.model.chunks[0].decoder.layers
        assert [isinstance(layer.mlp.linear_fc1.weight, Weight) for layer in layers] == [False, True, True, False]
        assert not trainer.train_step(batches_for(trainer)).skipped


def test_rope_scaling_matches_transformers():
    transformers = pytest.importorskip("transformers")
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    rope = {"rope_type": "llama3", "rope_theta": 500000.0, **scaling}
    config = transformers.LlamaConfig(head_dim=64, max_position_embeddings=131072, rope_parameters=rope)
    _, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(16)[None])
    with trainer_for(
        "--position-embedding-type rope --use-rope-scaling --rotary-base 500000 --kv-channels 64"
    ) as trainer:
        ours = trainer.model.chunks[0].decoder.layers[0].self_attention.tables[1]
    torch.testing.assert_close(ours, sin[0, :, 32:], rtol=1e-3, atol=1e-9)
