import math

import pytest
import torch

pytest.importorskip("trl")

import peft
import transformers
import trl

from fp8.conversion.modules import stand_in
from fp8.hugging_face import freeze, prepare
from fp8.parameter.state import slot_of
from fp8.parameter.tensors import Weight
from tests.fp8.measures import error, same
from tests.fp8.models import build, weights
from tests.fp8.pretrained import arguments, create, logged, preferences, saved, scorer, sequences, tokenizer

pytestmark = pytest.mark.usefixtures("quick_collections")
ONLINE = {"RLOO": (trl.RLOOTrainer, trl.RLOOConfig), "GRPO": (trl.GRPOTrainer, trl.GRPOConfig)}
both_ways = pytest.mark.parametrize("lora", [False, True])


def adapter(lora, task="CAUSAL_LM"):
    return {"peft_config": peft.LoraConfig(task_type=task, r=4, target_modules="all-linear")} if lora else {}


def frozen_in_fp8(model):
    layers = [p for name, p in model.named_parameters() if "_proj" in name and "lora_" not in name]
    return all(isinstance(p, Weight) and not p.requires_grad and slot_of(p) is None for p in layers)


def politeness(completions, **_):
    return [float(text.split().count("please")) for text in completions]


def online(method, folder, rewards, model=None, keywords=(), **options):
    trainer, config = ONLINE[method]
    sizes = {"num_generations": 4, "per_device_train_batch_size": 16, "max_completion_length": 3, "beta": 0.02}
    return trainer(
        model or saved(create(), folder / "policy"),
        rewards,
        arguments(folder, config, **{**sizes, **options}),
        train_dataset=preferences().select_columns("prompt"),
        **dict(keywords),
    )


def dpo(folder, model=None, keywords=(), **options):
    model = model or saved(create(), folder / "policy")
    config = arguments(folder, trl.DPOConfig, **options)
    return trl.DPOTrainer(model, args=config, train_dataset=preferences(), **dict(keywords))


@both_ways
def test_sft_follows_the_stock_loss_through_trls_chunked_head(lora, tmp_path):
    def losses(level):
        data = {"train_dataset": sequences(), "processing_class": tokenizer()}
        trainer = trl.SFTTrainer(create(), arguments(tmp_path, trl.SFTConfig), **data, **adapter(lora))
        if level:
            prepare(trainer, level)
            assert isinstance(trainer.model.get_output_embeddings().weight, Weight)
            assert frozen_in_fp8(trainer.model) == lora
        trainer.train()
        return logged(trainer, "loss")

    ours = losses("O4")
    assert ours == pytest.approx(losses(None), rel=0.02) and ours[-1] < ours[0] - 0.05


@both_ways
def test_a_reward_model_learns_with_its_score_layer_out_of_fp8(lora, tmp_path):
    data = {"train_dataset": preferences(), "processing_class": tokenizer()}
    trainer = trl.RewardTrainer(scorer(), arguments(tmp_path, trl.RewardConfig), **data, **adapter(lora, "SEQ_CLS"))
    prepare(trainer, "O4")
    trainer.train()
    assert logged(trainer, "accuracy")[-1] == 1 and logged(trainer, "loss")[-1] < 0.5
    assert not any(stand_in(module) for name, module in trainer.model.named_modules() if "score" in name)


@pytest.mark.parametrize(("level", "lora"), [("O2", False), ("O4", False), ("O4", True)])
def test_dpo_starts_level_with_its_frozen_reference(level, lora, tmp_path):
    trainer = dpo(tmp_path, keywords=adapter(lora), beta=1.0, model_init_kwargs={"dtype": "bfloat16"})
    prepare(trainer, level, exclude=["*.o_proj"] if level == "O2" else ())
    trainer.train()
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6) and losses[-1] < 0.5
    assert frozen_in_fp8(trainer.ref_model or trainer.model) == (level == "O4")


def test_dpo_takes_models_that_went_through_initialize(tmp_path):
    model, optimizer = build("O4", create(), lr=1e-2)
    given = {"ref_model": freeze(create(), "O4"), "optimizers": (optimizer, None), "processing_class": tokenizer()}
    trainer = dpo(tmp_path, model, given, beta=1.0, precompute_ref_log_probs=True)
    trainer.train()
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3) and losses[-1] < 0.5


@pytest.mark.parametrize(("method", "options"), [("RLOO", {}), ("GRPO", {"cast_lm_head_to_fp32": True})])
def test_online_rl_raises_the_reward_against_frozen_fp8_models(method, options, tmp_path):
    rewards = [politeness, saved(scorer(), tmp_path / "scorer")]
    trainer = online(method, tmp_path, rewards, max_steps=10, learning_rate=3e-2, **options)
    prepare(trainer, "O4")
    others = trainer.ref_model, trainer.reward_funcs[1]
    before = list(map(weights, others))
    trainer.train()
    rewards, divergences = logged(trainer, "rewards/politeness/mean"), logged(trainer, "kl")
    assert rewards[0] < 0.6 and rewards[-1] > 1.5
    assert divergences[0] == 0 and divergences[-1] > 0.1
    assert all(map(frozen_in_fp8, others)) and same(list(map(weights, others)), before)


def test_a_reference_adapter_keeps_its_precision(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(create(), tmp_path / "policy"))
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    trainer = online("RLOO", tmp_path, politeness, peft.get_peft_model(base, config), max_steps=3)
    prepare(trainer, "O4")
    trainer.train()
    divergences = logged(trainer, "kl")
    assert frozen_in_fp8(trainer.model) and divergences[0] == 0 and divergences[-1] != 0


def test_resumed_rloo_has_the_same_bits(tmp_path):
    runs = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        trainer = online("RLOO", tmp_path, politeness, max_steps=4, save_strategy="steps", save_steps=2)
        prepare(trainer, "O4")
        trainer.train(resume)
        runs.append(weights(trainer.model))
    assert same(*runs)


def test_a_moving_reference_must_keep_its_dtype(tmp_path):
    trainer = dpo(tmp_path, sync_ref_model=True, ref_model_sync_steps=2, ref_model_mixup_alpha=1.0, max_steps=2)
    with pytest.raises(ValueError, match="quantize_frozen=False"):
        prepare(trainer, "O4")
    prepare(trainer, "O4", quantize_frozen=False)
    trainer.train()
    assert same(weights(trainer.ref_model), weights(trainer.model))


def test_log_probabilities_from_before_the_conversion_are_refused(tmp_path):
    with pytest.raises(ValueError, match="precompute_ref_log_probs"):
        prepare(dpo(tmp_path, precompute_ref_log_probs=True), "O4")


def test_a_frozen_scorer_stays_near_its_original():
    tokens = torch.tensor(sequences()["input_ids"])
    with torch.inference_mode():
        original = scorer().eval()(tokens).logits
    model = freeze(scorer(), "O4")
    with torch.inference_mode():
        assert 1e-3 < error(model(tokens).logits, original) < 0.08
    assert frozen_in_fp8(model) and not model.training and not isinstance(model.score.weight, Weight)
