"""QK-norm, norms after attention and the MLP, windows, scaled RoPE, the other activations and the z-loss, in training.

tests/fp8lm/convert compares their forward pass with Transformers'.
"""

import pytest
import torch
import torch.nn.functional as F

from megatron.fp8lm.training.summary import summarize
from tests.fp8lm.model.test_layer import first_layer, randn
from tests.fp8lm.model.test_plain_layer import errors, results
from tests.training_runs import GEMMA3, OLMO2, PP, QWEN3, SP, TP, ZERO, batches_for, pieces, train, trainer_for

# LayerNorm, biases, no grouped queries and partial RoPE, which none of the published families has with these features.
_BIASED = "--qk-layernorm --squared-relu --position-embedding-type yarn --rotary-scaling-factor 4 --rotary-percent 0.5"
MODELS = {
    "qwen3": QWEN3,
    "olmo2": OLMO2,
    "gemma3": GEMMA3,
    "biased": f"{_BIASED} --qk-layernorm-across-heads --norm-placement both --z-loss-coeff 0.01",
    "learned": "--qk-layernorm --norm-placement post --geglu",
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("level", ["O0", "O2", "O4"])
def test_plain_equals_fused_to_rounding(level, model):
    flags = f"--opt-level {level} {MODELS[model]}"
    fused, forms = results(flags, torch.float32)
    plain, _ = results(f"{flags} --no-layer-fusion", torch.float32)
    assert forms == ["fused"] * 2
    # Softmax ignores what is added to every key, so without RoPE that bias has no gradient to compare.
    output, *grads = errors(*zip(*((a, b) for a, b in zip(plain, fused, strict=True) if b.norm() > 1e-3), strict=True))
    assert output < 1e-5
    assert max(grads) < {"O0": 1e-5, "O2": 0.01, "O4": 0.12}[level]


def test_a_hook_fires_on_each_of_the_new_norms():
    with trainer_for(f"--num-layers 1 --bf16 --opt-level O4 {GEMMA3}") as trainer:
        layer = first_layer(trainer)
        norms = [module for name, module in layer.named_modules() if name.endswith("layernorm")]
        seen = []
        for module in norms:
            with module.register_forward_hook(lambda module, *_: seen.append(module)):
                layer(randn(0, torch.bfloat16))
        assert seen == norms and len(norms) == 6
        assert "5 tokens in 1 of 1 layers" in summarize(trainer)


def test_every_layout_trains_as_one_process_does():
    context = "--context-parallel-size 2"
    layouts = {
        "qwen3": f"{SP} {ZERO} --recompute-granularity full",
        "olmo2": f"{SP} {context} --cp-comm-type all_gather",
        "gemma3": f"{PP} {context}",
        "biased": f"{TP} {PP}",
    }
    alone = train(1, *(MODELS[name] for name in layouts), steps=2)
    *parallel, rounded = train(
        4, *(f"{MODELS[name]} {layout}" for name, layout in layouts.items()), f"{OLMO2} {SP} --opt-level O4", steps=2
    )
    for name, one, many in zip(layouts, alone, parallel, strict=True):
        assert many.losses == pytest.approx(one.losses, rel=1e-5), name
        assert many.norms == pytest.approx(one.norms, rel=1e-4), name
        norms = [key for key in one.final if key.endswith("layernorm.weight")]
        assert max(errors(*([run.final[key] - run.initial[key] for key in norms] for run in (many, one)))) < 0.01, name
    assert rounded.losses == pytest.approx(alone[1].losses, rel=0.01)
    assert rounded.norms[0] == pytest.approx(alone[1].norms[0], rel=0.02)


def test_the_z_loss_enters_the_gradients_and_not_the_reported_loss():
    with trainer_for("--num-layers 1 --z-loss-coeff 0.05") as trainer:
        head, x = trainer.model.chunks[0].output_layer, randn(0).requires_grad_()
        weight = torch.randn(384, 64, generator=torch.Generator().manual_seed(1)).mul_(0.2).requires_grad_()
        labels, mask = torch.arange(32).view(2, 16), (torch.arange(32).view(2, 16) % 3 > 0).float()
        loss = head(x, weight, labels, mask)
        logits = (x @ weight[:300].t()).permute(1, 2, 0)
        exact = (F.cross_entropy(logits, labels, reduction="none") * mask).sum()
        z_loss = 0.05 * (logits.logsumexp(1).square() * mask).sum()
        torch.testing.assert_close(loss, exact)
        torch.testing.assert_close(*(torch.autograd.grad(total, [x, weight]) for total in (loss, exact + z_loss)))


def test_the_weight_decay_switches_move_only_their_own_parameters():
    def after_a_step(flags):
        with trainer_for(f"--num-layers 1 {QWEN3} {flags}") as trainer:
            trainer.train_step(batches_for(trainer))
            return {name: values.clone() for name, _, values in pieces(trainer)}

    usual, undecayed = after_a_step(""), after_a_step("--weight-decay 0")
    switched = after_a_step("--no-embedding-weight-decay --apply-wd-to-qk-layernorm")
    words = "embedding.word_embeddings.weight"
    qk_norms = {f"decoder.layers.0.self_attention.{part}_layernorm.weight" for part in "qk"}
    assert {name for name in usual if not torch.equal(usual[name], switched[name])} == {words, *qk_norms}
    assert torch.equal(switched[words], undecayed[words])
    assert all((switched[name] < undecayed[name]).all() for name in qk_norms)
