import copy

import pytest
import torch

pytest.importorskip("trl")

import peft
import transformers

import fp8
from fp8.conversion.modules import is_converted, stand_in
from fp8.hugging_face import freeze, prepare
from fp8.linear.gemms import Fp8Product
from fp8.parameter.tensors import Weight
from tests.fp8.measures import error, same
from tests.fp8.models import build, weights
from tests.fp8.pretrained import create, logged, sequences, trainer_for

pytestmark = pytest.mark.usefixtures("quick_collections")
TOKENS = torch.tensor(sequences(4)["input_ids"])


def with_lora(model, autocast=True, **options):
    options = {"target_modules": "all-linear", "fan_in_fan_out": model.config.model_type == "gpt2", **options}
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=autocast)


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def tuned(folder, model, level="O4", resume=None, **options):
    trainer = trainer_for(folder, model, **options)
    prepare(trainer, level)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [("llama", torch.bfloat16, {}), ("gpt2", torch.float32, {}), ("llama", torch.float32, {"use_dora": True})],
)
def test_adapters_learn_in_their_own_precision_over_frozen_fp8(family, dtype, options, tmp_path):
    def base():
        return create(family=family, dtype=dtype)

    trainer = tuned(tmp_path, with_lora(base(), **options), activation_checkpointing=True, max_steps=10)
    model = trainer.model
    assert trainer.evaluate()["eval_loss"] < logged(trainer, "loss")[0] - 0.1
    for name, p in model.named_parameters():
        if "lora_" in name:
            assert (type(p), p.dtype) == (torch.nn.Parameter, torch.float32)
        else:
            assert isinstance(p, Weight) == (p.dim() == 2)
    assert not any(stand_in(module) for name, module in model.named_modules() if "lora_" in name)
    with model.disable_adapter():
        assert same(logits(model), logits(freeze(base(), "O4")))

    trainer.save_model()
    assert same(logits(freeze(peft.PeftModel.from_pretrained(base(), tmp_path), "O4")), logits(model))
    assert same(logits(peft.PeftModel.from_pretrained(freeze(base(), "O4"), tmp_path)), logits(model))


def test_a_resumed_adapter_has_the_same_bits(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3}
    whole = tuned(tmp_path, with_lora(create(dtype=torch.bfloat16)), **saving)
    resumed = tuned(tmp_path / "again", with_lora(create(dtype=torch.bfloat16)), resume=str(tmp_path / "checkpoint-3"))
    assert same(weights(resumed.model), weights(whole.model))
    with pytest.raises(RuntimeError, match="replaced after prepare"):
        tuned(tmp_path, with_lora(create(dtype=torch.bfloat16), False), resume=str(tmp_path / "checkpoint-3"))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_keeps_an_update_that_fp8_would_round_away(safe_merge):
    model = with_lora(create())
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-4)
    model, optimizer = build("O4", model, quantize_frozen=True)
    frozen, delta = layer.weight.detach().clone(), layer.get_delta_weight("default")
    with pytest.raises(RuntimeError, match="rounded away"):
        model.merge_adapter(safe_merge=safe_merge)
    for each in (copy.deepcopy(model), model):
        merged = each.merge_and_unload(safe_merge=safe_merge)
        assert not is_converted(merged) and merged.lm_head.weight is merged.model.embed_tokens.weight
        assert error(merged.model.layers[0].mlp.up_proj.weight - frozen, delta) < 1e-3
    with pytest.raises(RuntimeError, match="has left FP8"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_saved_module_trains_as_the_output_layer_and_survives_merging(tmp_path):
    model = tuned(tmp_path, with_lora(create(), modules_to_save=["lm_head"])).model
    head = model.get_output_embeddings()
    for layer in (head.original_module, head.modules_to_save["default"]):
        assert isinstance(layer.weight, Weight) and not isinstance(stand_in(layer).product, Fp8Product)
    assert error(head.weight, head.original_module.weight) > 0.5
    expected = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    loaded = freeze(peft.PeftModel.from_pretrained(create(), tmp_path / "adapter"), "O4")
    assert error(logits(loaded), expected) < 2e-3  # a saved master that lies on a tie may round to the other side
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected) < 0.06


def test_adapters_added_to_a_frozen_model_train_with_the_stock_optimizer(tmp_path):
    trainer = trainer_for(tmp_path, with_lora(freeze(create(), "O4")), max_steps=10)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < logged(trainer, "loss")[0] - 0.1
    expected = logits(trainer.model)
    assert error(logits(fp8.revert(trainer.model).merge_and_unload()), expected) < 0.06
