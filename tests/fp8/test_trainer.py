import gc

import pytest
import torch

pytest.importorskip("trl")

import transformers

import fp8
from fp8.hugging_face import prepare
from fp8.parameter.state import slot_of
from fp8.parameter.tensors import Weight
from tests import workers
from tests.fp8.measures import error, same
from tests.fp8.models import build, flat, weights
from tests.fp8.pretrained import arguments, create, logged, sequences, trainer_for

pytestmark = pytest.mark.usefixtures("quick_collections")


def prepared(folder, level="O4", model=None, **options):
    trainer = trainer_for(folder, model, **options)
    prepare(trainer, level)
    return trainer


def initialized(folder, level="O4", model=None, **options):
    model, optimizer = build(level, create() if model is None else model, lr=1e-2)
    return trainer_for(folder, model, (optimizer, None), **options)


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def movement(trainer):
    return flat(trainer.model.state_dict().values()) - flat(create().state_dict().values())


routes = pytest.mark.parametrize("route", [prepared, initialized])


@routes
def test_o0_takes_the_stock_trainers_steps(route, tmp_path):
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.3, "warmup_steps": 2, "weight_decay": 0.1}
    optimizers = (None, None)
    model = create()
    if route is initialized:
        optimizers = build(None, model, lr=1e-2)[1], None
    stock, ours = (
        trained(trainer_for(tmp_path, model, optimizers, **options)),
        trained(route(tmp_path, "O0", **options)),
    )
    assert min(logged(ours, "grad_norm")) > 0.3
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-4)
    assert error(movement(ours), movement(stock)) < 1e-3


@routes
@pytest.mark.parametrize(
    ("level", "family", "dtype"),
    [("O1", "llama", torch.float32), ("O2", "gpt2", torch.float32), ("O4", "llama", torch.bfloat16)],
)
def test_training_follows_the_stock_loss_and_saves_an_ordinary_model(route, level, family, dtype, tmp_path):
    options = {"bf16": True, "gradient_accumulation_steps": 2, "activation_checkpointing": True, "max_steps": 8}
    stock = trained(trainer_for(tmp_path, create(family=family), **options))
    ours = trained(route(tmp_path, level, create(family=family, dtype=dtype), **options))
    assert any(isinstance(p, Weight) for p in ours.model.parameters())
    loss = ours.evaluate()["eval_loss"]
    assert loss < 0.75 * logged(ours, "loss")[0]
    assert loss == pytest.approx(stock.evaluate()["eval_loss"], rel=0.05)
    ours.save_model()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert same(dict(loaded.state_dict()), dict(ours.model.state_dict()))


@pytest.mark.parametrize(("bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_trainers_autocast_reaches_fp8_layers(bf16, dtype, tmp_path):
    trainer, seen = prepared(tmp_path, max_steps=1, bf16=bf16), []
    trainer.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    trainer.train()
    assert seen == [dtype]


def test_a_scheduler_made_before_the_conversion_sets_the_rate(tmp_path):
    model, optimizer = build(None, create(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step == 0))
    once = trained(prepared(tmp_path, model=model, optimizers=(optimizer, scheduler)))
    assert logged(once, "learning_rate") == [1e-2, 0, 0, 0, 0, 0]
    assert movement(once).abs().max() == pytest.approx(1e-2, rel=0.1)


@pytest.mark.parametrize(("level", "most"), [("O1", 0), ("O2", 5e-4), ("O4", 5e-4)])
def test_masters_start_from_the_loaded_values(level, most, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    loaded, weight = create().get_parameter(name), prepared(tmp_path, level).model.get_parameter(name)
    assert error(slot_of(weight).master_values(), loaded) <= most
    assert error(weight, loaded) > 1e-2


@routes
@pytest.mark.parametrize(("level", "family", "dtype"), [("O2", "gpt2", torch.float32), ("O4", "llama", torch.bfloat16)])
def test_a_resumed_run_has_the_same_bits(route, level, family, dtype, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2, "bf16": True}
    whole = trained(route(tmp_path / "whole", level, create(family=family, dtype=dtype), **options))
    resumed = route(tmp_path / "resumed", level, create(family=family, dtype=dtype), **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-3"))
    assert same(weights(resumed.model), weights(whole.model))
    assert same(resumed.optimizer.state_dict(), whole.optimizer.state_dict())


@routes
def test_the_best_model_is_loaded_at_the_end(route, tmp_path):
    every = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trained(route(tmp_path, **every, **worst))
    first, _, last = logged(trainer, "eval_loss")
    assert last < 0.9 * first
    assert trainer.evaluate()["eval_loss"] == pytest.approx(first, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({"optim": "sgd"}, {}, "not SGD"),
        ({"bf16_full_eval": True}, {}, "would cast"),
        ({"ddp_bucket_cap_mb": 5}, {}, "bucket_elements"),
        ({"ddp_broadcast_buffers": True}, {}, "only once"),
        ({"save_strategy": "steps"}, {"shard_optimizer": True}, "rank 0's optimizer alone"),
        ({}, {"data_parallel": False}, "all ranks"),
        ({}, {"exclude": "nothing"}, "matches no module"),
        ({}, {"opt_level": "O9"}, "unknown level"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_changes(options, keywords, message, tmp_path):
    trainer = trainer_for(tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        prepare(trainer, **keywords)
    assert {type(p) for p in trainer.model.parameters()} == {torch.nn.Parameter}


def test_a_trainer_in_the_wrong_state_is_refused(tmp_path):
    lazy = transformers.Trainer(model_init=lambda: create(), args=arguments(tmp_path), train_dataset=sequences())
    cases = {"converted already": prepared(tmp_path), "model_init": lazy}
    for message, trainer in {**cases, "trained already": trained(trainer_for(tmp_path, max_steps=1))}.items():
        with pytest.raises(ValueError, match=message):
            prepare(trainer)
    with pytest.raises(TypeError, match="not LlamaForCausalLM"):
        prepare(create())


def test_a_data_parallel_replica_is_refused():
    model, _ = build("O2", create())
    with pytest.raises(RuntimeError, match="wrapped in DataParallel"):
        model._replicate_for_data_parallel()(torch.tensor([[3]]))


def outcome(trainer):
    return movement(trainer), logged(trainer, "loss"), logged(trainer, "grad_norm")


def on_two_ranks(folder):
    gc.freeze()
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.3}
    saving = {"save_strategy": "steps", "save_steps": 3, **options}
    results = {"O0": outcome(trained(prepared(folder, "O0", **options)))}

    whole, reductions = prepared(folder, **saving), []
    reduce = whole.optimizer.reducer._reduce
    whole.optimizer.reducer._reduce = lambda *call: reductions.append(1) or reduce(*call)
    results["O4"], results["reductions"] = outcome(trained(whole)), len(reductions)
    torch.distributed.barrier()
    resumed = trained(prepared(folder / "again", **saving), resume_from_checkpoint=str(folder / "checkpoint-3"))
    results["resumed"] = movement(resumed)

    sharded = trainer_for(folder, **options)
    prepare(sharded, "O4", shard_optimizer=True)
    results["sharded"] = logged(trained(sharded), "loss")

    with pytest.raises(RuntimeError, match=r"prepare\(trainer\)"):
        initialized(folder).train()
    inside = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(build("O0", create())[0]))
    with pytest.raises(RuntimeError, match="cannot be wrapped"):
        inside(torch.tensor([[3]]))
    torch.nn.parallel.DistributedDataParallel(fp8.revert(build("O2", create())[0]))(torch.tensor([[3]]))
    return results


def test_two_ranks_train_as_one_process_does(tmp_path):
    first, second = workers.run(2, on_two_ranks, tmp_path, join=False)
    assert same(first, second)
    options = {"per_device_train_batch_size": 8, "max_grad_norm": 0.3}
    for level, most in (("O0", 1e-3), ("O4", 0.15)):
        moved, losses, norms = outcome(trained(prepared(tmp_path, level, **options)))
        assert error(first[level][0], moved) < most
        assert first[level][1] == pytest.approx(losses, rel=most / 10)
        assert first[level][2] == pytest.approx(norms, rel=most / 2)
    assert first["reductions"] == 6  # one a step, not one a micro-batch
    assert same(first["resumed"], first["O4"][0])
    assert first["sharded"] == pytest.approx(first["O4"][1], rel=0.015)
