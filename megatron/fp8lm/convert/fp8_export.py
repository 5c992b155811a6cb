"""`export-hf --dtype fp8`: the weights that a run's GEMMs read, in the block format of vLLM and Transformers.

`X.weight` is E4M3. `X.weight_scale_inv` is FP32, with one multiplier for each 128x128 block. Where such a block lies
within one of the run's, it gets that block's bytes and scale. Otherwise, as where a block mixes the heads of several
query groups or two tensor-parallel shards, its values move to a new power-of-two scale, and only underflow changes one.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fp8.formats import BLOCK_SIZE, E4M3, Block, scale_for
from fp8.parameter.state import Storage, weight_format
from fp8.qtensor import QTensor
from fp8.quantization import quantize
from megatron.fp8lm.checkpoint import Checkpoint
from megatron.fp8lm.config.schema import PrecisionConfig
from megatron.fp8lm.convert.mapping import NAMES, Rule
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.model.build import DTYPES, Outline

SCALE_SUFFIX = "_scale_inv"
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")
_EXPERTS = re.compile(r".*\.experts(?=\.)")


def _blocks(matrix: torch.Tensor) -> torch.Tensor:
    """A view in which dimensions 1 and 3 run within a 128x128 block."""
    return matrix.view(len(matrix) // BLOCK_SIZE, BLOCK_SIZE, -1, BLOCK_SIZE)


def _kinds(modules: Iterable[str]) -> str:
    """Modules by their last names, for a message."""
    return ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in modules))


def _module(part: str) -> str:
    return part.removesuffix(".weight")


class Fp8Export:
    """The tensors of an FP8 export. `masters` gives a parameter's masters, rounded to the run's dtype."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: PrecisionConfig,
        outline: Outline,
        mapping: list[Rule],
        masters: Callable[[str], torch.Tensor],
    ) -> None:
        self._checkpoint = checkpoint
        self._masters = masters
        self._recipe = precision.recipe
        self._dtype = DTYPES[precision.dtype]
        kinds = {name: declared.kind for name, *_, declared in outline.sites}
        first = precision.num_layers_at_start_in_bf16
        fp8_layers = range(first, outline.context.model.num_layers - precision.num_layers_at_end_in_bf16)
        self._stored_in: dict[str, Block | None] = {}  # the blocks of each one-byte weight that is exported
        self._encoded: set[str] = set()  # by our names
        self._wide: dict[str, list[str]] = {}  # their modules, by the reason
        self._unlisted: list[str] = []  # their other matrices in the layers, such as routers
        for rule in mapping:
            kind, layer = kinds.get(rule.name, "vector"), _LAYER.match(rule.name)
            trained_wide = layer is not None and int(layer[1]) not in fp8_layers
            reason = _reason_to_stay_wide(rule, trained_wide=trained_wide) if kind == "linear" else None
            # A layer's matrix that is served wide gets its masters, which have the lower loss.
            self._stored_in[rule.name] = None if reason else Storage.of(self._recipe, kind, self._dtype).weight
            if reason:
                self._wide.setdefault(reason, []).extend(map(_module, rule.parts))
            elif kind == "linear":
                self._encoded.add(rule.name)
            elif layer is not None and len(rule.shape) == 2:
                self._unlisted += map(_module, rule.parts)
        self._outcomes: dict[str, str] = {}  # of each of their modules that has been encoded
        self._changed: Counter[str] = Counter()  # values, by module

    def encodes(self, rule: Rule) -> bool:
        return rule.name in self._encoded

    def settings(self, model_type: str) -> dict[str, Any]:
        """What config.json gains. Transformers and vLLM each have a name for the list of wide modules."""
        if not self._encoded:
            return {}
        heads = dict.fromkeys(("lm_head", NAMES[model_type].head))
        wide = [*heads, *self._unlisted, *(module for modules in self._wide.values() for module in modules)]
        # Once loaded, a layer's experts are one module, under `mlp` in every family.
        stacks = dict.fromkeys(found[0] for module in wide if (found := _EXPERTS.match(module)))
        wide += dict.fromkeys(name for stack in stacks for name in (stack, stack.replace("block_sparse_moe", "mlp")))
        method = {"quant_method": "fp8", "fmt": E4M3.name, "activation_scheme": "dynamic"}
        skipped = {"modules_to_not_convert": wide, "ignored_layers": wide}
        return {"quantization_config": {**method, "weight_block_size": [BLOCK_SIZE, BLOCK_SIZE], **skipped}}

    def tensors(self, rule: Rule) -> dict[str, torch.Tensor]:
        """What the files hold of a parameter."""
        if not self.encodes(rule):
            return dict(rule.split(self.values(rule)))
        found = {}
        for part, matrix in self._encode(rule).items():
            found[part], found[part + SCALE_SUFFIX] = matrix.tensors()
        return found

    def values(self, rule: Rule) -> torch.Tensor:
        """What those stand for, in our layout and the run's dtype."""
        if self.encodes(rule):
            matrices = self._encode(rule)
            return rule.join(lambda part: matrices[part].dequantize(self._dtype))
        if self._stored_in[rule.name] is None:
            return self._masters(rule.name)
        return self._trained(rule)[0].to(self._dtype)

    def notices(self) -> list[str]:
        """What became of the layers' matrices, once all have been written."""
        lines = []
        for outcome in dict.fromkeys(self._outcomes.values()):
            modules = [module for module, each in self._outcomes.items() if each == outcome]
            changed = sum(self._changed[module] for module in modules)
            lines.append(f"{len(modules)} matrices ({_kinds(modules)}) {outcome.format(changed=changed)}")
        for reason, modules in self._wide.items():
            lines.append(f"{len(modules)} matrices ({_kinds(modules)}) stay wide, because {reason}")
        if not self._encoded:
            lines.append("no matrix is left for FP8, so this is an ordinary model without a quantization_config")
        return lines

    def _encode(self, rule: Rule) -> dict[str, QTensor]:
        if self._stored_in[rule.name] is None:
            # FP8 GEMMs on a wide weight round that weight, and not its master.
            wide = self._masters(rule.name)
            source = wide if self._recipe.multiplies_in_fp8 else self._checkpoint.values(rule.name)
            outcome = "were not stored in FP8, and are rounded to it here"
            self._outcomes |= dict.fromkeys(map(_module, rule.parts), outcome)
            return {part: quantize(values, E4M3, Block.SQUARE) for part, values in rule.split(source)}
        values, scales = (dict(rule.split(matrix)) for matrix in self._trained(rule))
        return {part: self._rescaled(_module(part), values[part], scales[part]) for part in rule.parts}

    def _rescaled(self, module: str, values: torch.Tensor, scales: torch.Tensor) -> QTensor:
        """E4M3 `values`, each with the scale that it had, in the export's blocks."""
        blocks, before = _blocks(values), _blocks(scales)
        shared = before.amax((1, 3), keepdim=True)
        aligned = before.amin((1, 3), keepdim=True) == shared
        scale = torch.where(aligned, shared, scale_for(blocks.abs().amax((1, 3), keepdim=True), E4M3))
        data = (blocks / scale).to(E4M3.dtype)
        self._changed[module] = int((data.float() * scale != blocks).sum())
        self._outcomes[module] = (
            "hold the run's own bytes and scales"
            if aligned.all()
            else "have blocks that do not line up with the run's; their new scales rounded {changed:,} values again"
        )
        return QTensor(data.view(values.shape), scale[:, 0, :, 0].contiguous(), Block.SQUARE)

    def _trained(self, rule: Rule) -> tuple[torch.Tensor, torch.Tensor]:
        """A one-byte weight, decoded to FP32, and the scale of each of its values."""
        checkpoint, block = self._checkpoint, self._stored_in[rule.name]
        assert block is not None
        values, scales = torch.empty(rule.shape), torch.empty(rule.shape)
        parameter = checkpoint.parameters[rule.name]
        for rank, placement in parameter.placements.items():
            rows = range(placement.rows)
            if "weight" in parameter.parts:
                weight = checkpoint.stored(rule.name, "weight", rank, rows)
            else:  # the weight is the rounding of a full master, in each rank's own blocks
                weight = quantize(checkpoint.stored(rule.name, "master", rank, rows), weight_format(block), block)
            ones = QTensor(torch.ones_like(weight.data, dtype=torch.int8), weight.scale, weight.block)
            for whole, local in (values, weight.dequantize()), (scales, ones.dequantize()):
                for box in placement.boxes(rows):
                    corner = whole[box.global_row :, box.global_column :]
                    corner[: len(box.rows), : len(box.columns)] = local[box.local]
        if not all(bound.isfinite() for bound in values.aminmax()):
            raise UserError(f"{rule.name} is not finite")
        return values, scales


def _reason_to_stay_wide(rule: Rule, *, trained_wide: bool) -> str | None:
    """The parts of a rule share one fate, because vLLM fuses them again."""
    if rule.transposed:
        return "Transformers' FP8 layers do not replace GPT-2's Conv1D, which would ignore the scales"
    if trained_wide:
        return "the run kept their layers out of FP8"
    if any(side % BLOCK_SIZE for part in rule.parts for side in rule.their_shape(part)):
        return (
            f"a side of theirs, or of a matrix that vLLM fuses with them, is no multiple of {BLOCK_SIZE}: "
            "loaders misread or refuse such blocks"
        )
    return None
