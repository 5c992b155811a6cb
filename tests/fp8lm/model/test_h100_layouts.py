"""Each preset at full width, on the first rank of its own layout, on meta tensors: these take a GPU's path."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fp8 import gpus, hardware
from fp8.fp4.gemms import Fp4Product
from fp8.fp4.matmul import Route
from fp8.kernels import gemm
from fp8.parameter.main_grad import Clock
from megatron.fp8lm.config import parse
from megatron.fp8lm.config.presets import PRESETS
from megatron.fp8lm.model.build import build_model
from megatron.fp8lm.parallel.topology import pretend
from megatron.fp8lm.planning.stand_ins import cuda_operators
from tests.fp8 import h100

META = torch.device("meta")
# O1 and O2 differ in their optimizer alone. Blockwise products take no E5M2, so the hybrid format goes with the others.
LEVELS = ("--opt-level O0", "--opt-level O2", "--opt-level O3", "--opt-level O4")
SCALINGS = (
    "--fp8-format e4m3",
    "--fp8-format e4m3 --fp8-recipe tensorwise",
    "--fp8-format hybrid --fp8-recipe delayed --keep-fp8-transpose-cache",
)
RECIPES = [" ".join(flags) for flags in itertools.product(LEVELS, SCALINGS)]
RECIPES.append("--opt-level O4 --optimize-for speed")
RECIPES.append("--opt-level O3 --fp4-recipe dge-occ")  # on an H100, NVFP4's products are plain BF16 ones


def trace(preset, recipes):
    """For each recipe, one layer and the head, forward and backward: its products, attentions and padded operands.

    Pipeline stages repeat the same layer, so there is one stage.
    """
    ranks = PRESETS[preset]["tensor_model_parallel_size"]
    base = (
        f"--preset {preset} --num-layers 1 --pipeline-model-parallel-size 1 --mock-data --tokenizer-type NullTokenizer"
    )
    configs = [parse(f"{base} {flags}".split(), ranks) for flags in recipes]
    with pretend(configs[0].parallel, 0, META) as topology, cuda_operators():
        fused, align, seen = F.scaled_dot_product_attention, gemm._aligned, {}

        def attention(q, k, v, **options):
            h100.check_cudnn(q, k, v, **options)
            seen["attentions"] += 1
            return fused(q, k, v, **options)

        def product(*operands, **options):
            seen["products"] += 1
            return h100.scaled_mm(*operands, **options)

        def aligned(operand, mxfp8):
            seen["padded"] += (result := align(operand, mxfp8)) is not operand.data
            return result

        with (
            mock.patch.multiple(F, scaled_mm=product, scaled_dot_product_attention=attention),
            mock.patch.object(gemm, "_aligned", aligned),
        ):
            for config in configs:
                seen.update(products=0, attentions=0, padded=0)
                recipe, _ = hardware.resolve(config.precision.recipe.for_micro_batches(1), gpus.named("h100"))
                (chunk,) = build_model(config, recipe, PRESETS[preset]["vocab_size"], topology, Clock()).chunks
                for module in chunk.modules():
                    if isinstance(getattr(module, "product", None), Fp4Product):
                        module.product.route = Route.on(gpus.named("h100"), has_blocks=False)
                tokens = torch.zeros(config.training.micro_batch_size, config.model.seq_length, device=META).long()
                if recipe.head_product == "fp8":
                    chunk(tokens, tokens, tokens.float()).backward()
                else:
                    chunk(tokens).sum().backward()
                yield dict(seen)


@pytest.mark.parametrize("preset", [name for name in PRESETS if "num_experts" not in PRESETS[name]])
def test_every_product_obeys_an_h100s_rules_without_padding_and_attention_qualifies_for_both_kernels(preset):
    with_head = [f"--opt-level O4 {scaling} --fp8-output-proj" for scaling in SCALINGS[:2]]
    *layers, blockwise_head, tensorwise_head = trace(preset, [*RECIPES, *with_head])
    assert layers == [{"products": 4 * 3, "attentions": 1, "padded": 0}] * len(RECIPES)
    assert blockwise_head == tensorwise_head and blockwise_head["products"] >= 5 * 3 and not blockwise_head["padded"]


@pytest.mark.parametrize("fault", ["fp32", "odd channels", "transposed channels"])
def test_the_flash_rules_refuse_what_would_fall_back(fault):
    q = torch.empty(2, 4, 64, 36 if fault == "odd channels" else 64, dtype=torch.bfloat16, device=META)
    q = {"fp32": q.float(), "transposed channels": q.mT}.get(fault, q)
    with pytest.raises(AssertionError):
        h100.check_flash(q, q, q, is_causal=True)


@pytest.mark.parametrize("shape", [(1, 4, 64, 160), (1, 4, 1, 64)], ids=["wide heads", "one key"])
def test_the_cudnn_rules_refuse_what_only_flash_attention_takes(shape):
    q = torch.empty(shape, dtype=torch.bfloat16, device=META)
    h100.check_flash(q, q, q, is_causal=True)
    with pytest.raises(AssertionError):
        h100.check_cudnn(q, q, q, is_causal=True)
