import itertools
from dataclasses import replace

import pytest
import torch
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids

from megatron.fp8lm.data import Batch
from megatron.fp8lm.training.inputs import prepare
from megatron.fp8lm.training.interval import Interval, flops_per_token
from tests import workers
from tests.document_runs import EOD, MASKS, PLAIN_MOMENT, batches_for, gradient_error, row, train
from tests.fp8lm.command_lines import refusal, resolved
from tests.training_runs import INTERLEAVED, LLAMA, SP, VOCABULARY, assemble, trainer_for


def each_document_alone(flags):
    """The loss and the gradient of the first step's rows, from a model that knows nothing of documents."""
    with trainer_for(f"{PLAIN_MOMENT} --micro-batch-size 4 {flags}") as trainer:
        batch, loss = next(batches_for(trainer)), 0.0
        for fields in zip(batch.tokens, batch.labels, batch.loss_mask, strict=True):
            ends = [index + 1 for index, token in enumerate(fields[0][:-1]) if token == EOD]
            for document in zip(*(field[None].tensor_split(ends, 1) for field in fields), strict=True):
                part = trainer.model.chunks[0](*document) / batch.loss_mask.sum()
                part.backward()
                loss += part.item()
        grads = [
            (e.name, e.partition, e.slot.grad.matrix.dequantize().view(e.partition.local_shape))
            for e in trainer.entries
        ]
        return loss, assemble([grads])


@pytest.mark.parametrize(
    ("model", "masks"), [("", MASKS), (LLAMA, "--reset-attention-mask")], ids=["learned positions", "RoPE"]
)
def test_loss_and_gradient_are_those_of_each_document_alone(model, masks):
    model += " --num-layers 4"
    loss, gradient = each_document_alone(model)
    masked, unmasked = train(1, f"{model} {masks}", model)
    layout = f"{SP} --recompute-granularity full" if "rope" in model else INTERLEAVED
    for run in masked, *train(2, f"{model} {masks} {layout}"):
        assert run.figures[0] == pytest.approx(loss, rel=1e-5)
        assert gradient_error(run.gradient, gradient) < 1e-5
    assert gradient_error(unmasked.gradient, gradient) > 0.1


@pytest.mark.parametrize(("mask", "positions"), [(True, True), (True, False), (False, True)])
def test_each_flag_gives_megatrons_mask_and_positions(mask, positions):
    config = resolved("--reset-attention-mask " * mask + "--reset-position-ids" * positions)
    tokens = torch.stack([row(index, 32)[:-1] for index in range(4)])
    packing = prepare(Batch(tokens, tokens, torch.ones(4, 32)), config, EOD, torch.device("cpu"), None).packing
    document = torch.arange(len(packing.lengths)).repeat_interleave(torch.tensor(packing.lengths)).view(4, 32)
    for index, ids in enumerate(tokens):
        hidden, _, expected = _get_ltor_masks_and_position_ids(ids, EOD, positions, mask, False, True)
        own = document[index] * packing.masked
        assert torch.equal((own[:, None] == own).tril(), ~hidden[0])
        assert torch.equal(packing.positions.expand(32, 4)[:, index], expected)


def test_each_flag_alone_reaches_the_model():
    runs = train(1, "", "--reset-attention-mask", "--reset-position-ids", MASKS)
    assert all(gradient_error(a.gradient, b.gradient) > 0.05 for a, b in itertools.combinations(runs, 2))


def _logged_flops_per_token(variants):
    found = []
    for flags in variants:
        with trainer_for(f"{PLAIN_MOMENT} --eval-iters 1 {flags}") as trainer:
            interval, batches = Interval(trainer), batches_for(trainer)
            interval.results.append(trainer.train_step(batches))
            trainer.evaluate(itertools.repeat(next(batches)))  # which is not counted
            report = interval.report()
            found.append(2e12 * report.tflops_per_gpu / report.tokens_per_s)
    return found


def test_the_logged_throughput_counts_attention_within_documents_only():
    tokens = torch.stack([row(index, 16)[:-1] for index in range(4)])
    ended = (tokens == EOD).int()
    document = ended.cumsum(1) - ended
    spared = (document[:, :, None] != document[:, None]).sum() / tokens.numel()  # keys a token, in both directions
    variants = "", MASKS, f"{MASKS} --context-parallel-size 2", f"{MASKS} {INTERLEAVED} --num-layers 4"
    whole, replicas, context, deep = workers.run(2, _logged_flops_per_token, variants)[0]
    assert [replicas, context] == pytest.approx([whole - 6 * 2 * 64 * float(spared)] * 2, abs=200)
    assert replicas < deep < 2 * replicas


def test_a_window_counts_the_keys_that_it_leaves():
    model = resolved().model
    distance = torch.arange(32)[:, None] - torch.arange(32)
    spared = (distance >= 8).sum() / 32 - (32 - 8) / 32 / 2  # Megatron counts the triangle's edge at half
    windowed = flops_per_token(replace(model, window_size=(7, 0)), VOCABULARY)
    assert flops_per_token(model, VOCABULARY) - windowed == 12 * 8 * 64 * spared


def test_flags_that_change_nothing_are_named():
    assert "--reset-position-ids (as in Megatron" in resolved(f"{LLAMA} --reset-position-ids").notices[-1]
    assert "--reset-attention-mask (--data" in resolved(f"--dataloader-inter-document-masking {MASKS}").notices[-1]
    assert resolved(f"{LLAMA} {MASKS}").notices == resolved("--reset-position-ids").notices == ()


@pytest.mark.parametrize("flag", [*MASKS.split(), "--dataloader-inter-document-masking", "--context-parallel-size 2"])
def test_the_transformer_engine_baseline_refuses_by_name(flag):
    assert f"{flag} belongs to fp8-lm's own layers" in refusal(f"--transformer-impl transformer_engine {flag}", 2)
