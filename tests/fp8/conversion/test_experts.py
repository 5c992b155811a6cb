"""Transformers' mixtures of experts after `fp8.initialize`, against the same models as Transformers runs them."""

import copy
import io
import os
import warnings

os.environ.update(HF_HUB_OFFLINE="1")

import pytest
import torch
import torch.distributed as dist
import transformers

import fp8
from fp8 import hardware
from fp8.conversion import experts
from fp8.conversion.modules import is_converted, replace_forward
from fp8.linear.gemms import NativeProduct
from fp8.parameter.state import slot_of
from fp8.parameter.tensors import Weight
from tests import workers
from tests.fp8.measures import error, randn, same

FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64},
    "olmoe": {"num_experts": 4, "hidden_act": "gelu"},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},  # transposed, with biases and a gate of its own
}


def create(family="mixtral", dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 32, "num_hidden_layers": 1, "num_experts_per_tok": 2, "initializer_range": 0.1}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **{**sizes, **tokens, **FAMILIES[family], **options})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")


def build(level, model=None, **options):
    model = create() if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return (model, optimizer) if level is None else fp8.initialize(model, optimizer, level, **options)


def stack(model):
    return model.model.layers[0].mlp.experts


def batch(step):
    return (torch.arange(16) * 3 + torch.arange(4)[:, None] * 7 + step) % 32


def train(model, optimizer, steps, micro_batches=2):
    losses = []
    for step in steps:
        for tokens in batch(step).chunk(micro_batches):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(state, dict))


def both_passes(module):
    x, gates = randn(200, 64).requires_grad_(), randn(200, 2, seed=1).sigmoid().requires_grad_()
    y = module(x, randn(200, 4, seed=2).topk(2).indices, gates)
    y.backward(randn(200, 64, seed=3))
    return [y, x.grad, gates.grad, *(parameter.grad.clone() for parameter in module.parameters())]


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_are_transformers_own_within_rounding(family):
    original = create(family)
    for parameter in stack(original).parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    wide, converted = copy.deepcopy(stack(original)), build("O4", copy.deepcopy(original))[0]
    replace_forward(wide, experts.ExpertsForward(wide, [NativeProduct()] * 2, compact=False))
    expected = both_passes(stack(original))
    assert max(map(error, both_passes(wide), expected)) < 1e-6
    assert 0.04 < max(map(error, both_passes(stack(converted)), expected)) < 0.1


@pytest.mark.parametrize(("level", "options"), [("O0", {}), ("O2", {"scaling": "guarded"}), ("O4", {})])
def test_training_follows_pytorchs_and_resumes_bit_for_bit(level, options):
    expected = train(*build(None), range(8))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model, optimizer = build(level, **options)
    losses = train(model, optimizer, range(4))
    states = saved(model.state_dict()), saved(optimizer.state_dict())
    losses += train(model, optimizer, range(4, 8))
    assert losses == pytest.approx(expected, rel=1e-5 if level == "O0" else 0.05) and losses[-1] < losses[0] / 2
    again, other = build(level, create(seed=1), **options)
    again.load_state_dict(states[0])
    other.load_state_dict(states[1])
    assert train(again, other, range(4, 8)) == losses[4:]


def test_experts_take_five_bytes_and_are_described():
    model, optimizer = build("O4", create("qwen3_moe", torch.bfloat16, hidden_size=128, moe_intermediate_size=128))
    train(model, optimizer, range(1))
    weight = stack(model).gate_up_proj
    assert isinstance(weight, Weight) and weight.shape == (4, 256, 128)
    assert sum(slot_of(weight).ledger().values()) / weight.numel() == pytest.approx(5.09, abs=0.01)
    assert optimizer.state[weight]["exp_avg"].shape == weight.shape
    text = fp8.describe(model)
    assert "GEMMs: experts, in a loop: e4m3, blockwise" in text and "experts.gate_up_proj" not in text


def test_a_stacked_weight_reads_writes_copies_and_reverts_as_a_matrix_does():
    original = create()
    model, _ = build("O2", copy.deepcopy(original))
    weight, values = stack(model).down_proj, stack(original).down_proj.detach()
    assert (
        error(weight[2], values[2]) < 0.04
        and error(model.state_dict()["model.layers.0.mlp.experts.down_proj"], values) < 1e-3
    )
    with torch.no_grad():
        weight[1].zero_()
        weight.mul_(2)
        values[1] = 0
        logits = model(batch(0)).logits
        for twin in (copy.deepcopy(model), saved(model)):
            assert isinstance(stack(twin).down_proj, Weight) and same(twin(batch(0)).logits, logits)
            stack(twin).down_proj.mul_(0.5)
            assert error(stack(twin).down_proj, values) < 0.04
    fp8.revert(model)
    assert not is_converted(model) and "forward" not in vars(stack(model))
    assert type(stack(model).down_proj) is torch.nn.Parameter and error(stack(model).down_proj, 2 * values) < 1e-3


def test_save_pretrained_writes_what_transformers_reads(tmp_path):
    model, optimizer = build("O4")
    train(model, optimizer, range(2))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert same(loaded.state_dict(), {name: values.clone() for name, values in model.state_dict().items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_that_was_saved_with_the_experts_left_out_loads(dtype):
    old, old_optimizer = build("O2", create(dtype=dtype), exclude=["*.experts"])
    assert type(stack(old).down_proj) is torch.nn.Parameter and "forward" not in vars(stack(old))
    train(old, old_optimizer, range(2))
    model, optimizer = build("O2", create(dtype=dtype, seed=1))
    model.load_state_dict(saved(old.state_dict()))
    optimizer.load_state_dict(saved(old_optimizer.state_dict()))
    before, after = stack(old).down_proj, stack(model).down_proj
    assert error(after.precise(), slot_of(before).master_values().view(before.shape)) < 3e-4
    for name in ("exp_avg", "exp_avg_sq", "step"):
        assert error(optimizer.state[after][name], old_optimizer.state[before][name]) < 1e-3


def test_frozen_experts_generate_under_autocast_and_compile_around():
    original = create().requires_grad_(False)
    model, _ = fp8.initialize(copy.deepcopy(original), quantize_frozen=True)
    assert isinstance(stack(model).down_proj, Weight)
    with torch.autocast("cpu"):
        assert model.generate(batch(0)[:1, :4], max_new_tokens=2, do_sample=False).shape == (1, 6)
    block, x = model.model.layers[0].mlp, randn(2, 16, 64)
    assert error(block(x), original.model.layers[0].mlp(x)) < 0.08
    assert same(torch.compile(block, backend="aot_eager")(x), block(x))


def test_a_write_through_data_reaches_plain_experts_that_are_multiplied_in_fp8():
    model, _ = build("O0", product="e4m3")
    assert both_passes(stack(model))[0].any()
    stack(model).down_proj.data.zero_()
    assert not both_passes(stack(model))[0].any()


def test_a_router_that_is_a_linear_layer_stays_wide():
    model = create()
    model.model.layers[0].mlp.gate = router = torch.nn.Linear(64, 4)
    build("O2", model)
    assert not isinstance(router.weight, Weight) and "forward" not in vars(router)


def test_a_loop_on_a_gpu_fp4_and_experts_that_stay_out_are_announced(monkeypatch):
    with pytest.warns(UserWarning, match="experts have no FP4 GEMMs"):
        model, optimizer = build("O4", fp4="nvfp4")
    assert isinstance(stack(model).down_proj, Weight) and train(model, optimizer, range(1))[0] < 5
    model = create()
    stack(model).act_fn = torch.nn.PReLU()
    with pytest.warns(UserWarning, match="experts with parameters other than"):
        build("O2", model)
    forward = experts.ExpertsForward(stack(create()), [NativeProduct()] * 2, compact=False)
    assert not forward.notices()
    monkeypatch.setattr(hardware, "is_gpu", lambda target: True)
    assert "one after another" in forward.notices()[0]


def test_experts_that_peft_adapts_keep_their_dtype():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    with pytest.warns(UserWarning, match="experts that PEFT adapts"):
        model, optimizer = build("O2", peft.get_peft_model(create(), config), quantize_frozen=True)
    losses = train(model, optimizer, [0] * 3)
    assert losses[-1] < losses[0]


def sharded_and_not():
    results = []
    for sharded in (False, True):
        model = create().requires_grad_(False)  # without sharding, a wide gradient's mean is rounded once more
        stack(model).requires_grad_()
        model, optimizer = build("O4", model, shard_optimizer=sharded)
        losses = train(model, optimizer, range(dist.get_rank(), 6, 2), micro_batches=1)
        results.append((losses, stack(model).gate_up_proj.detach().clone()))
    return results, len(slot_of(stack(model).gate_up_proj).owned)


def test_ranks_shard_the_experts_state():
    (first, rows), (second, _) = workers.run(2, sharded_and_not)
    assert rows == 4 * 192 // 2 and same(first[0], first[1]) and same(first[1][1], second[1][1])
