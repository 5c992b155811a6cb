"""A `transformer_engine` package in plain PyTorch, so that megatron-core's real spec and wrappers run on a CPU.

It has the three modules of a layer, and behaves as releases 2.14 and 2.21 do in what we rely on: arguments, parameter
names, parallel modes, accumulation into `main_grad`, the cache of weights between first micro-batches, recomputation,
and the global list of maxima that delayed scaling reduces. It does no FP8 arithmetic. Every other name is an empty
class. Install it before megatron-core is imported.
"""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

SEEN = []  # for each product: its FP8 recipe and the ranks that share its amax, or None outside FP8
_ACTIVE = []
_AMAX_GROUPS = []  # of every delayed-scaling module that has run in this process
RELEASE = "2.14.0"
_HONOURED = {"tp_group", "sequence_parallel", "fuse_wgrad_accumulation", "return_bias"}
_HONOURED |= {"eps", "normalization", "zero_centered_gamma"}
_WITHOUT_EFFECT = {"device", "init_method", "get_rng_state_tracker", "rng_tracker_name", "name", "ub_name"}


def _regions():
    from megatron.core.tensor_parallel import mappings

    return mappings


class _Gemms(torch.autograd.Function):
    """With `fused`, the weight's gradient goes into `main_grad`, in that tensor's dtype."""

    @staticmethod
    def forward(ctx, x, weight, values, first, fused):
        ctx.save_for_backward(x, values)
        ctx.weight, ctx.first, ctx.fused = weight, first, fused
        return x @ values.t()

    @staticmethod
    def backward(ctx, grad):
        (x, values), weight = ctx.saved_tensors, ctx.weight
        addend = grad.flatten(0, 1).t().float() @ x.flatten(0, 1).float()
        if not ctx.fused:
            return grad @ values, addend.to(weight.dtype), None, None, None
        total, dummy = weight.main_grad, None
        assert total.is_contiguous() and total.shape == weight.shape
        total.copy_(addend) if ctx.first else total.add_(addend)  # None accumulates, as False does
        if hasattr(weight, "grad_added_to_main_grad"):  # Megatron's DDP sets this, and gets an uninitialised gradient
            weight.grad_added_to_main_grad, dummy = True, torch.full_like(weight, torch.nan)
        return grad @ values, dummy, None, None, None


class _WithExtraState(nn.Module):
    def get_extra_state(self):
        raise AssertionError("our checkpoints hold parameters, and never ask for these modules' state_dict")


class _Product(_WithExtraState):
    def __init__(self, in_features, out_features, *, parallel_mode, tp_size, bias, params_dtype, **options):
        super().__init__()
        unknown = {name: value for name, value in options.items() if value and name not in _HONOURED | _WITHOUT_EFFECT}
        assert not unknown, f"the stand-in would ignore {unknown}"
        if options["tp_group"] is not None:
            tp_size = options["tp_group"].size()
        self.options, self.parallel_mode, self.use_bias = options, parallel_mode, bias
        self.split, self.save_original_input, self.cached = tp_size > 1, False, None
        column = parallel_mode == "column"
        shape = (out_features // tp_size, in_features) if column else (out_features, in_features // tp_size)
        if "normalization" in options:  # these come first among the parameters
            unset = torch.full((in_features,), torch.nan, dtype=params_dtype)
            self.layer_norm_weight = nn.Parameter(unset)
            self.layer_norm_bias = nn.Parameter(unset.clone()) if options["normalization"] == "LayerNorm" else None
        self.weight = nn.Parameter(torch.full(shape, torch.nan, dtype=params_dtype))
        self.bias = nn.Parameter(torch.full(shape[:1], torch.nan, dtype=params_dtype)) if bias else torch.Tensor()

    def _multiplied_weight(self, x, first):
        """Only FP8 has a cache, which None bypasses and which False fills only if it is empty."""
        if not _ACTIVE:
            return self.weight.detach()
        assert all(t.shape[:-1].numel() % 8 == 0 and t.shape[-1] % 16 == 0 for t in (x, self.weight)), "FP8 sizes"
        recipe, group = _ACTIVE[-1]
        if _is_delayed(recipe) and group not in _AMAX_GROUPS:
            _AMAX_GROUPS.append(group)
        if first is None:
            return self.weight.detach()
        if first or self.cached is None:
            self.cached = self.weight.detach().clone()
        return self.cached

    def forward(self, x, is_first_microbatch=None):
        options, regions, column = self.options, _regions(), self.parallel_mode == "column"
        group, sequence = options["tp_group"], options["sequence_parallel"]
        assert all(parameter.dtype == x.dtype for parameter in self.parameters()), "norms and biases too"
        values = self._multiplied_weight(x, is_first_microbatch)
        if self.split and column:
            gather = regions.gather_from_sequence_parallel_region
            x = (gather if sequence else regions.copy_to_tensor_model_parallel_region)(x, group=group)
        SEEN.append(_described(*_ACTIVE[-1]) if _ACTIVE else None)
        y = _Gemms.apply(x, self.weight, values, is_first_microbatch, options["fuse_wgrad_accumulation"])
        if self.split and not column:
            scatter = regions.reduce_scatter_to_sequence_parallel_region
            y = (scatter if sequence else regions.reduce_from_tensor_model_parallel_region)(y, group=group)
        return (y, self.bias) if options["return_bias"] else y + self.bias if self.use_bias else y


class Linear(_Product):
    pass


class LayerNormLinear(_Product):
    def forward(self, x, is_first_microbatch=None):
        gain, eps = self.layer_norm_weight + self.options["zero_centered_gamma"], self.options["eps"]
        if self.layer_norm_bias is None:
            return super().forward(F.rms_norm(x, gain.shape, gain, eps), is_first_microbatch)
        return super().forward(F.layer_norm(x, gain.shape, gain, self.layer_norm_bias, eps), is_first_microbatch)


class LayerNorm(_WithExtraState):
    """QK-norm's. Its keywords are those that megatron-core passes."""

    def __init__(self, normalized_shape=None, *, hidden_size=None, eps, zero_centered_gamma, params_dtype, **unused):
        super().__init__()
        unset = torch.full((normalized_shape or hidden_size,), torch.nan, dtype=params_dtype)
        self.weight = nn.Parameter(unset)
        self.bias = nn.Parameter(unset.clone())
        self.eps, self.offset = eps, float(zero_centered_gamma)

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight + self.offset, self.bias, self.eps)


class DotProductAttention(_WithExtraState):
    def __init__(self, *, attention_dropout, sequence_parallel, get_rng_state_tracker, **unused):
        super().__init__()
        self.dropout = attention_dropout
        shared = sequence_parallel or get_rng_state_tracker is None
        self.randomness = contextlib.nullcontext if shared else get_rng_state_tracker().fork

    def set_context_parallel_group(self):
        raise AssertionError("megatron-core only reads this method's signature")

    def forward(self, query, key, value, attention_mask, attn_mask_type):
        assert attention_mask is None and attn_mask_type == "causal"
        heads = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        with self.randomness():
            dropout = self.dropout * self.training
            out = F.scaled_dot_product_attention(*heads, dropout_p=dropout, is_causal=True, enable_gqa=True)
        return out.permute(2, 0, 1, 3).flatten(2)


def apply_rotary_pos_emb(t, freqs, **unused):
    turned, rest = t[..., : freqs.shape[-1]], t[..., freqs.shape[-1] :]
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * freqs.cos() + torch.cat([-second, first], -1) * freqs.sin(), rest], -1).to(t.dtype)


class _SplitAlongDim:
    @staticmethod
    def apply(x, dim, sizes):
        return x.split(sizes, dim)


def _is_delayed(recipe):
    return "Delayed" in type(recipe).__name__


def _described(recipe, group):
    settings = (getattr(recipe, name, None) for name in ("fp8_format", "margin", "amax_history_len"))
    return type(recipe).__name__, *settings, dist.get_process_group_ranks(group or dist.group.WORLD)


@contextlib.contextmanager
def fp8_autocast(enabled=True, fp8_recipe=None, fp8_group=None):
    """Leaving the outermost one reduces the maxima of every delayed-scaling module so far, whatever its model."""
    assert enabled
    _ACTIVE.append((fp8_recipe, fp8_group))
    try:
        yield
    finally:
        _ACTIVE.pop()
    if not _ACTIVE and torch.is_grad_enabled():
        assert all(group is fp8_group for group in _AMAX_GROUPS), "an earlier model's ranks would be waited for"


def checkpoint(function, *args, distribute_saved_activations, get_rng_state_tracker, tp_group):
    """Reentrant. The second pass gets the first one's generators and recipe."""
    from megatron.core import tensor_parallel

    entered = list(_ACTIVE)

    def under_the_same_recipe(*inputs):
        outside, _ACTIVE[:] = list(_ACTIVE), entered
        try:
            return function(*inputs)
        finally:
            _ACTIVE[:] = outside

    return tensor_parallel.checkpoint(under_the_same_recipe, distribute_saved_activations, *args)


def get_cpu_offload_context(*args, **kwargs):
    return contextlib.nullcontext(), None


class FP8GlobalStateManager:
    AUTOCAST_DEPTH = 0

    @staticmethod
    def reset():
        _ACTIVE.clear()
        _AMAX_GROUPS.clear()

    @staticmethod
    def is_fp8_enabled():
        return bool(_ACTIVE)


class Format:
    E4M3, HYBRID = "e4m3", "hybrid"


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _empty_class(name)


def _empty_class(name):
    return _Anything(name, (), {"__init__": lambda self, *args, **kwargs: vars(self).update(kwargs)})


class _Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("pytorch", "common", "recipe", "ops", "distributed"):
            return importlib.import_module(f"{self.__name__}.{name}")
        made = not self.__name__.endswith(".ops") and name in _IMPLEMENTED
        setattr(self, name, globals()[name] if made else _empty_class(name))
        return getattr(self, name)


_IMPLEMENTED = {
    *("Linear", "LayerNorm", "LayerNormLinear", "DotProductAttention", "apply_rotary_pos_emb", "_SplitAlongDim"),
    *("fp8_autocast", "FP8GlobalStateManager", "get_cpu_offload_context", "Format", "checkpoint"),
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        ours = name.partition(".")[0] in ("transformer_engine", "transformer_engine_torch")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        module.__version__ = RELEASE


def install():
    """Also lets the CPU and its generator answer for the GPU's, which megatron-core's layers ask for."""
    sys.meta_path.insert(0, _Finder())
    torch.compiler.set_stance("force_eager")  # megatron-core's fusions, which would each take seconds to compile
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
