import copy

import pytest
import torch

from fp8.parameter.tensors import Weight
from tests.fp8.measures import error, same
from tests.fp8.models import LEVELS, build, flat, weights

transformers = pytest.importorskip("transformers")

TOKENS = (torch.arange(48).view(4, 12) * 5 + 1) % 50
pytestmark = pytest.mark.parametrize("family", ["gpt2", "llama"])


def create(family, layers=2):
    torch.manual_seed(0)
    common = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if family == "gpt2":
        dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        config = transformers.GPT2Config(n_embd=48, n_layer=layers, n_head=2, n_positions=16, **dropouts, **common)
    else:
        sizes = {"hidden_size": 48, "intermediate_size": 136, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **common)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def loss_of(model):
    return model(TOKENS, labels=TOKENS, use_cache=False).loss


def train(model, optimizer, steps):
    for _ in range(steps):
        loss = loss_of(model)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
    return loss.item()


@pytest.mark.parametrize("level", LEVELS)
def test_a_model_learns_generates_and_saves(family, level, tmp_path):
    model, optimizer = build(level, create(family), lr=1e-2)
    layers = [p for name, p in model.named_parameters() if p.dim() == 2 and (".h." in name or ".layers." in name)]
    assert {isinstance(p, Weight) for p in layers} == {level != "O0"}
    assert train(model, optimizer, 15) < 0.6

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert same(dict(loaded.state_dict()), dict(model.state_dict()))
    for each, mode in ((model, torch.no_grad), (copy.deepcopy(model), torch.inference_mode), (loaded, torch.no_grad)):
        with mode():
            assert same(each.eval().generate(TOKENS[:, :8], max_new_tokens=4, do_sample=False), TOKENS)


@pytest.mark.parametrize("level", ["O2", "O4"])
def test_gradients_are_near_pytorchs_with_and_without_autocast(family, level):
    reference = create(family)
    loss_of(reference).backward()
    for dtype, autocast in ((torch.float32, False), (torch.float32, True), (torch.bfloat16, False)):
        model, _ = build(level, create(family).to(dtype))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model)
        loss.backward()
        assert error(flat(p.grad for p in model.parameters()), flat(p.grad for p in reference.parameters())) < 0.12


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("level", ["O2", "O4"])
def test_gradient_checkpointing_changes_no_bit(family, level):
    results = []
    for reentrant in (None, False, True):
        model, optimizer = build(level, create(family))
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        results.append((train(model, optimizer, 2), weights(model)))
    assert same(results[0], results[1]) and same(results[0], results[2])


def test_o4_saves_fewer_activations_and_enclosing_hooks_see_them_all(family):
    def saved(level):
        model, tensors = build(level, create(family))[0], []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: tensors.append(t.detach()), lambda _: None):
            loss_of(model)
        own = {p.untyped_storage().data_ptr() for p in model.parameters() if not isinstance(p, Weight)}
        storages = [t.untyped_storage() for t in tensors if not isinstance(t, Weight)]
        total = sum({s.data_ptr(): s.nbytes() for s in storages if s.data_ptr() not in own}.values())
        return total, sum(isinstance(t, Weight) for t in tensors)

    (wide, _), (narrow, seen) = saved("O0"), saved("O4")
    assert narrow < 0.5 * wide
    assert seen == saved("O3")[1]
