import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import fp8
from fp8 import kernels
from fp8.conversion.modules import stand_in
from fp8.parameter.tensors import Weight
from tests.fp8.kernels.test_operators import CALLS, Calls
from tests.fp8.measures import error, same
from tests.fp8.models import Tiny, build, flat, train, weights


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    torch._dynamo.reset()
    # pytest would listen to this log, and every graph would then be printed.
    monkeypatch.setattr(torch._logging._internal.trace_log, "handlers", [])
    monkeypatch.setattr(torch._logging._internal.trace_log, "addHandler", lambda handler: None)
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def compiled(model, backend="aot_eager", **options):
    """Compiles in place, and returns what counts the graphs."""
    counter = CompileCounterWithBackend(backend)
    model.compile(backend=counter, **{"fullgraph": True, **options})
    return counter


def layer(inputs=40, outputs=24, **options):
    torch.manual_seed(0)
    return nn.Linear(inputs, outputs, **options)


class Chain(nn.Sequential):
    """Dynamo starts no graph in PyTorch's own modules."""

    def forward(self, x):
        return super().forward(x)


def steps_on(model, optimizer, inputs, autocast=False):
    """All that some steps of two micro-batches compute."""
    seen = []
    for x in inputs:
        for part in (x, x.flip(-1)):
            part = part.clone().requires_grad_()
            with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
                y = model(part)
            y.float().square().sum().backward()
            seen += y.detach(), part.grad
        optimizer.step()
        optimizer.zero_grad()
    return seen, optimizer.state_dict()


def growing(*shape, device="cpu"):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)
    return [x, 100 * x, x / 100, x]


RECIPES = {
    "blockwise": ("O2", {}),
    "tensorwise": ("O1", {"scaling": "tensorwise", "product": "hybrid"}),
    "delayed": ("O4", {"scaling": "delayed", "amax_history_len": 2, "margin": 1}),
    "cached transpose": ("O2", {"cache_transpose": True}),
    "plain weight gradient": ("O2", {"fp8_wgrad": False, "scaling": "delayed"}),
    "plain weight": ("O0", {"product": "e4m3"}),
    "plain products": ("O2", {"product": "native"}),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_linear_layer_is_one_graph_that_equals_eager_however_amax_and_weights_change(recipe, device):
    level, options = RECIPES[recipe]
    inputs = growing(3, 7, 40, device=device)
    expected = steps_on(*build(level, layer().to(device), **options), inputs)
    model, optimizer = build(level, layer().to(device), **options)
    counter = compiled(model)
    assert same(steps_on(model, optimizer, inputs), expected)
    assert counter.frame_count == 1


def test_inductor_gives_the_same_bits(device):
    def make():
        return build("O2", Chain(layer(bias=False), layer(24, 150, bias=False)).to(device))

    inputs, (model, optimizer) = growing(130, 40, device=device), make()
    counter = compiled(model, "inductor")
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # probing for it takes longer than the test
        assert same(steps_on(model, optimizer, inputs), steps_on(*make(), inputs)) and counter.frame_count == 1


def test_autocast_and_any_number_of_tokens_need_no_further_graph():
    inputs = [growing(tokens, 40)[0] for tokens in (130, 300, 513)]
    model, optimizer = build("O2", layer())
    counter = compiled(model, dynamic=True)
    assert same(steps_on(model, optimizer, inputs, True), steps_on(*build("O2", layer()), inputs, True))
    assert counter.frame_count == 1


def test_layers_compiled_one_by_one_share_a_graph_but_not_their_histories():
    def make():
        blocks = (Chain(layer(40, 40), nn.Tanh()) for _ in range(3))
        return build("O2", nn.Sequential(layer(40, 40), *blocks), scaling="delayed")

    (model, optimizer), counter = make(), CompileCounterWithBackend("aot_eager")
    for block in model[1:]:
        block.compile(backend=counter, fullgraph=True)
    assert same(steps_on(model, optimizer, growing(5, 40)), steps_on(*make(), growing(5, 40)))
    assert counter.frame_count == 1


def test_a_plain_weight_is_quantised_once_a_step(monkeypatch):
    model, optimizer = build("O0", layer(), product="e4m3")
    compiled(model)
    steps_on(model, optimizer, growing(5, 40)[:1])
    quantised, cast = [], kernels.cast

    def counting(source, *rest):
        quantised.append(source.data.data_ptr() == model.weight.data_ptr())
        cast(source, *rest)

    monkeypatch.setattr(kernels, "cast", counting)
    steps_on(model, optimizer, growing(5, 40))
    assert sum(quantised) == 4


def test_a_copy_has_its_own_state_and_evaluates_in_inference_mode():
    model, optimizer = build("O2", layer(), scaling="delayed")
    x = growing(5, 40)[0]
    steps_on(model, optimizer, [x])
    twin = copy.deepcopy(model).eval()
    with torch.inference_mode():
        expected = twin(50 * x)
    steps_on(model, optimizer, [100 * x])
    compiled(twin)
    with torch.inference_mode():
        assert same(twin(50 * x), expected)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate_proj, self.up_proj = nn.RMSNorm(40), layer(40, 256), layer(40, 256, bias=False)
        self.down_proj = layer(256, 40)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(self.norm(x))) * self.up_proj(x))


def test_o4_saves_no_more_than_it_does_eagerly():
    def saved_bytes(level, compiling):
        (model, _), tensors = build(level, Gated()), []
        if compiling:
            compiled(model)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: tensors.append(t.detach()), lambda _: None):
            model(torch.ones(4, 128, 40, requires_grad=True))
        storages = [t.untyped_storage() for t in tensors if not isinstance(t, Weight) and t.numel() > 40 * 256]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    assert saved_bytes("O4", True) <= saved_bytes("O4", False) < 0.4 * saved_bytes("O3", False)


def test_tied_embeddings_and_a_checkpointed_block_train_to_the_same_bits():
    class Recomputing(Tiny):
        def block(self, x):
            return torch.utils.checkpoint.checkpoint(super().block, x, use_reentrant=False)

    eager, (model, optimizer) = build("O4", scaling="delayed"), build("O4", Recomputing(), scaling="delayed")
    counter = compiled(model)
    assert train(model, optimizer, 3, micro_batches=2) == train(*eager, 3, micro_batches=2)
    assert same(weights(model), weights(eager[0])) and counter.frame_count == 1


def test_code_that_reads_a_weight_itself_compiles():
    class Reading(nn.Sequential):
        def forward(self, x):
            return self[0](x) + x.to(self[0].weight.dtype) @ self[0].weight.t()

    model, optimizer = build("O2", Reading(layer()))
    compiled(model)
    inputs = growing(5, 40)[:2]
    assert same(steps_on(model, optimizer, inputs), steps_on(*build("O2", Reading(layer())), inputs))


@pytest.mark.parametrize("options", [{}, {"fp4": "nvfp4"}])
def test_a_whole_step_compiles_with_graph_breaks(options):
    def step(model, optimizer, x):
        for _ in range(2):
            model(x).square().sum().backward()
        fp8.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    results = []
    for function in (step, torch.compile(step, backend="aot_eager")):
        model, optimizer = build("O2", layer(), **options)
        for x in growing(16, 40):
            function(model, optimizer, x)
        results.append(optimizer.state_dict())
    assert same(*results)


def test_moving_a_model_to_where_it_is_keeps_its_weights_training():
    (model, optimizer), expected = build("O3"), train(*build("O3"), 2, micro_batches=2)
    model.up.weight.note = "mine"
    assert train(model.to("cpu").float(), optimizer, 2, micro_batches=2) == expected
    assert model.up.weight.note == "mine" and model.head.weight is model.embedding.weight
    with pytest.raises(RuntimeError, match="cannot be moved"):
        model.bfloat16()


@pytest.mark.parametrize(("family", "level"), [("gpt2", "O2"), ("llama", "O4")])
def test_hugging_face_models_are_one_graph(family, level):
    from tests.fp8.test_hugging_face import create, loss_of

    results = []
    for compiling in (False, True):
        model, _ = build(level, create(family, layers=1))
        model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which Dynamo cannot trace
        if compiling:
            compiled(model)
        loss = loss_of(model)
        loss.backward()
        results.append((loss.item(), flat(p.grad for p in model.parameters())))
    (expected, grads), (loss, got) = results
    assert loss == expected and error(got, grads) < 1e-6


def operator_calls():
    """Each of our operators, with arguments from a real call."""
    with Calls() as calls:
        for name, (make, _) in CALLS.items():
            getattr(kernels, name)(*make())
        for scaling in ("blockwise", "delayed"):
            model, _ = build("O2", layer(), scaling=scaling)
            x = torch.ones(5, 40, requires_grad=True)
            stand_in(model).compiled(x, model.weight, model.bias, False, True).sum().backward()
        torch.ops.fp8lm.from_tiles(*torch.ops.fp8lm.to_tiles(x.detach()), torch.bfloat16)
    return model, {func: args for func, args in calls.seen if func.namespace == "fp8lm"}


def test_the_operators_pass_opcheck(monkeypatch):
    monkeypatch.setattr(torch, "allclose", lambda a, b, equal_nan: same(a, b))  # PyTorch's takes no FP8
    _model, calls = operator_calls()
    assert len(calls) == len(CALLS) + 7
    for func, args in calls.items():
        torch.library.opcheck(func, torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args))
