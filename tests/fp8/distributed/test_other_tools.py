"""The library beside PyTorch's own distributed tools and Accelerate, on real processes."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8
from fp8.conversion.modules import stand_in
from tests import workers
from tests.fp8.measures import error, randn, same
from tests.fp8.models import Tiny, batch, build, flat, train, weights
from tests.fp8.optimizer.test_data_parallel import assert_ranks_agree


def everything(model, optimizer):
    return copy.deepcopy((dict(model.state_dict()), optimizer.state_dict()))


def check_checkpoints(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    rank = dist.get_rank()
    settings = [("O2", {"scaling": "tensorwise"}), ("O4", {}), ("O2", {"shard_optimizer": True})]
    for index, (level, options) in enumerate(settings):
        path, run = folder / str(index), build(level, Tiny().bfloat16(), seed=3, **options)
        train(*run, 2, rank=rank)
        state = dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True))
        if index:
            dcp.save(state, checkpoint_id=path)
        else:
            dcp.async_save(state, checkpoint_id=path).result()
        saved = everything(*run)

        resumed = build(level, Tiny(seed=1).bfloat16(), lr=1, **options)
        dcp.load({"model": resumed[0].state_dict()}, checkpoint_id=path)
        loaded, expected = dict(resumed[0].state_dict()), dict(saved[0])
        for key in ("embedding.weight", "head.weight") if level == "O4" else ():  # int8 and a residual: 15 bits a block
            torch.testing.assert_close(loaded.pop(key), expected.pop(key), rtol=2**-7, atol=2**-16)
        assert same(loaded, expected), "in place, with no load_state_dict"

        resumed = build(level, Tiny(seed=1).bfloat16(), lr=1, **options)
        state = dict(zip(("model", "optimizer"), get_state_dict(*resumed), strict=True))
        dcp.load(state, checkpoint_id=path)
        set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert train(*resumed, range(2, 3), rank=rank) == train(*run, range(2, 3), rank=rank)
        assert same(everything(*resumed), everything(*run)), (level, options)

    run, resumed = build("O2"), build("O2", Tiny(seed=1))
    train(*run, 1, rank=rank)
    model, optimizer = get_state_dict(*run, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_optimizer_state_dict(*resumed, optimizer, options=options)
    states.set_model_state_dict(resumed[0], model, options=options)
    assert same(everything(*resumed), everything(*run))

    model, _ = build("O2", Tiny(seed=rank), data_parallel=False)
    for entry in model.state_dict().values():
        dist.all_reduce(entry)
    assert_ranks_agree(weights(model))


def test_distributed_checkpoints_resume_bit_for_bit(tmp_path):
    workers.run(2, check_checkpoints, tmp_path)


def check_gemms_alone():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def under_fsdp(model, **options):
        for module in (model.up, model.down, model):
            fully_shard(module, **options)
        return model

    def gradients(model):
        return flat(p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters())

    rank = dist.get_rank()
    for wrap in (nn.parallel.DistributedDataParallel, under_fsdp):
        alone, model = (fp8.initialize(Tiny(), None, "O4")[0] for _ in range(2))
        wrapped = wrap(model)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (alone, wrapped)]
        for step in range(2):
            wrapped(batch(step, rank)).backward()
            for other in range(2):
                (alone(batch(step, other)) / 2).backward()
            assert error(gradients(wrapped), gradients(alone)) < 1e-4
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert stand_in(model.up) is not None

    with pytest.raises(RuntimeError, match="cannot be wrapped in FSDP"):
        under_fsdp(build("O2", data_parallel=False)[0])(batch(0))

    plain, mixed = Tiny(), fp8.initialize(Tiny())[0]
    under_fsdp(mixed, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for each in (plain, mixed):
        each(batch(0)).backward()
    assert 0.02 < error(gradients(mixed), gradients(plain)) < 0.1, "FP8's error, which is several times BF16's"


def test_fp8_gemms_alone_train_under_ddp_and_fsdp2_as_in_one_process():
    workers.run(2, check_gemms_alone)


def check_accelerate(folder):
    import accelerate

    os.environ["LOCAL_WORLD_SIZE"] = "2"
    warnings.simplefilter("ignore")
    unaware = accelerate.Accelerator(cpu=True)
    with pytest.raises(RuntimeError, match=r"fp8\.accelerate\.initialize"):
        unaware.prepare(build("O2")[0])

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    rank = accelerator.process_index
    assert accelerator.num_processes == 2
    model, converted = fp8.accelerate.initialize(accelerator, *build(None), "O2")
    model, optimizer = accelerator.prepare(model, converted)

    def steps(numbers):
        for step in numbers:
            for index in range(2):
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch(step, index, rank)))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
                    optimizer.zero_grad()
        return everything(model, converted)

    reference, own = build("O2")
    for step in range(3):
        with own.no_sync():
            (reference(batch(step, 0, rank)) / 2).backward()
        (reference(batch(step, 1, rank)) / 2).backward()
        fp8.clip_grad_norm_(reference.parameters(), 0.1)
        own.step()
        own.zero_grad()
    steps(range(2))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    assert same(steps([2]), everything(reference, own))
    assert converted.reducer.link.meter.sent == own.reducer.link.meter.sent
    accelerator.load_state(folder)
    assert same(steps([2]), everything(reference, own))
    assert isinstance(accelerator.prepare(nn.Linear(2, 2)), nn.parallel.DistributedDataParallel)

    sharded = accelerate.Accelerator(cpu=True)
    fp8.accelerate.initialize(sharded, *build(None), shard_optimizer=True)
    with pytest.raises(RuntimeError, match="rank 0's shard"):
        sharded.save_state(folder)


def test_accelerate_takes_the_steps_of_the_librarys_own_loop(tmp_path):
    pytest.importorskip("accelerate")
    workers.run(2, check_accelerate, tmp_path, join=False)


def check_errors_in_backward():
    def failing_pass(model, layers_done):
        def fail(_):
            raise torch.OutOfMemoryError

        hidden = model[:-layers_done](randn(4, 16))
        hidden.register_hook(fail)
        with pytest.raises(torch.OutOfMemoryError):
            model[-layers_done:](hidden).sum().backward()

    def make(**options):
        torch.manual_seed(0)
        return build("O2", nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), **options)

    def step(model, optimizer):
        model(randn(4, 16, seed=rank)).square().sum().backward()
        assert_ranks_agree(optimizer.slots[0].grad.scattered is None and model[0].weight.grad.clone())
        optimizer.step()
        return weights(model)

    rank = dist.get_rank()
    for options in ({"bucket_elements": 1}, {"bucket_elements": 1, "shard_optimizer": True}, {}):
        model, optimizer = make(**options)
        failing_pass(model, 1 + rank)
        optimizer.zero_grad()
        assert same(step(model, optimizer), step(*make(**options)))

    model, optimizer = make(bucket_elements=1)
    failing_pass(model, 1)
    model.zero_grad()
    with pytest.raises(RuntimeError, match="an earlier backward pass raised"):
        step(model, optimizer)
    optimizer.zero_grad()
    assert same(step(model, optimizer), step(*make()))


def test_a_batch_whose_backward_pass_raised_can_be_skipped():
    workers.run(2, check_errors_in_backward)


def check_sharded_writes():
    model, optimizer = build("O4", shard_optimizer=True)
    train(model, optimizer, 2, rank=dist.get_rank())
    before, backup = everything(model, optimizer), [p.data for p in model.parameters()]
    for values in ([torch.ones_like(p) for p in backup], backup):
        for p, value in zip(model.parameters(), values, strict=True):
            p.data = value
    assert same(everything(model, optimizer), before)
    model.up.weight.data.mul_(2)
    assert error(model.up.weight, 2 * before[0]["up.weight"]) < 0.01
    with pytest.raises(RuntimeError, match="sharded"):
        optimizer.state[model.up.weight]["exp_avg"]
    optimizer.state.clear()
    assert not optimizer.steps.any() and not any(slot.exp_avg.dequantize().any() for slot in optimizer.slots)


def test_sharded_masters_survive_a_swap():
    workers.run(2, check_sharded_writes)
