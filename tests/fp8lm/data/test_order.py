"""The cyclic order, phases and whole validation sets, against Megatron's own code where it is installed."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset

from megatron.fp8lm.data import batches, check_data
from megatron.fp8lm.data.datasets import local_datasets
from megatron.fp8lm.data.order import Cyclic
from megatron.fp8lm.data.phases import phase_after
from megatron.fp8lm.errors import UserError
from tests.fp8lm.data.samples import contents, megatrons, run, write_tokens


def numbered(count):
    return [dict.fromkeys(("tokens", "labels", "loss_mask"), torch.tensor(index)) for index in range(count)]


def drawn(samples, consumed, size, rank, ranks, count):
    options = {"micro_batch_size": size, "dp_rank": rank, "dp_size": ranks, "num_workers": 0, "pin_memory": False}
    stream = batches(samples, consumed_samples=consumed, **options)
    return [batch.tokens.tolist() for batch in itertools.islice(stream, count)]


@pytest.mark.parametrize("sharding", [True, False])
@pytest.mark.parametrize(("total", "size", "ranks"), [(24, 2, 3), (29, 2, 3), (7, 1, 2), (10, 3, 1)])
def test_the_cyclic_order_is_that_of_megatrons_sampler(total, size, ranks, sharding):
    sampler = pytest.importorskip("megatron.training.datasets.data_samplers").MegatronPretrainingRandomSampler
    ours, unit = Cyclic(numbered(total), size, ranks, sharding=sharding), size * ranks
    for rank, consumed in itertools.product(range(ranks), range(0, 3 * total, unit)):
        left = total // unit - consumed // unit % (total // unit)  # in this epoch
        theirs = list(sampler(None, total, consumed, size, rank, ranks, sharding))
        assert drawn(ours, consumed, size, rank, ranks, left) == theirs[:left]


@pytest.mark.parametrize("sharding", [True, False])
def test_each_cyclic_epoch_has_every_sample_once_in_a_new_order(sharding):
    cyclic = Cyclic(numbered(24), 2, 3, sharding=sharding)
    first, second = ([int(cyclic[24 * epoch + at]["tokens"]) for at in range(24)] for epoch in (0, 1))
    assert first != second and sorted(first) == sorted(second) == list(range(24))
    assert ({index // 8 for batch in drawn(cyclic, 0, 2, 1, 3, 8) for index in batch} == {1}) == sharding


def test_cyclic_repeats_a_blend_without_weights_and_marks_its_order(tmp_path):
    paths = ["--train-data-path", *(write_tokens(tmp_path / name, documents=5) for name in "ab")]
    with pytest.raises(UserError, match="read only once"):
        check_data(*run(*paths, train_iters=100))
    variants = [(), ("--no-data-sharding", "--micro-batch-size", 4, "--dry-run", "--gpus", 1)]
    sets = [local_datasets(*run(*paths, "--dataloader-type", "cyclic", *flags, train_iters=100)) for flags in variants]
    assert len(contents(sets[0].train, 400)) == 400
    assert (sets[0].fingerprint == sets[1].fingerprint) == (
        contents(sets[0].train, 400) == contents(sets[1].train, 400)
    )


PHASES = ("--phase-transition-iterations", "30, 10", "--save", "unused")


@pytest.mark.parametrize("iteration", [0, 9, 10, 29, 30, 49])
def test_a_phase_has_megatrons_size(iteration):
    theirs = pytest.importorskip("megatron.training.training")
    train = SimpleNamespace(train_samples=202, train_iters=50, global_batch_size=4)
    valid = SimpleNamespace(eval_global_batch_size=None, full_validation=True, eval_iters=0)
    sizes = theirs.calculate_train_valid_test_num_samples(
        train, valid, phase_transition_iterations=[10, 30], iteration=iteration
    )
    config, _ = run("--mock-data", *PHASES, train_iters=None, train_samples=202)
    assert phase_after(config, iteration).samples == sizes[0]


def test_a_phase_reads_megatrons_samples_from_their_start(tmp_path):
    web, code = (write_tokens(tmp_path / name, seed=seed) for seed, name in enumerate(("web", "code")))
    config, tokenizer = run("--train-data-path", 3, web, 1, code, *PHASES, train_iters=50)
    theirs = megatrons(GPTDataset, [80, 0, 0], tmp_path / "c", blend_per_split=[([web, code], [3.0, 1.0]), None, None])
    for iteration, consumed, first in ((10, 40, 40), (15, 60, 40), (10, 20, 20)):  # the last had smaller batches
        train = local_datasets(config, tokenizer, iteration, consumed).train
        assert [train[first + at]["tokens"].tolist() for at in range(80)] == contents(theirs[0], 80)


def test_full_validation_has_megatrons_samples_once_each(tmp_path):
    web, code = (write_tokens(tmp_path / name, documents=7, seed=seed) for seed, name in enumerate(("web", "code")))
    flags = ("--train-data-path", web, "--valid-data-path", web, code, "--full-validation", "--micro-batch-size", 4)
    source = {"blend_per_split": [([web], None), ([web, code], None), None], "full_validation": True}
    ours = [local_datasets(*run(*flags)).valid]
    theirs = [megatrons(GPTDataset, [40, None, 0], tmp_path / "c", **source)[1]]
    ours += local_datasets(*run(*flags, "--multiple-validation-sets")).valid_sets.values()
    theirs += megatrons(GPTDataset, [40, None, 0], tmp_path / "c", multiple_validation_sets=True, **source)[1]
    assert any(len(our) > len(their) for our, their in zip(ours, theirs, strict=True))
    for our, their in zip(ours, theirs, strict=True):
        counted = [our[at]["tokens"].tolist() for at in range(len(our)) if our[at]["loss_mask"].any()]
        assert counted == contents(their, len(their)) and len(our) % 4 == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path 1 A 1 A --full-validation", "without weights"),
        ("--data-path A --multiple-validation-sets", "needs --valid-data-path"),
        ("--train-data-path A --valid-data-path A A --multiple-validation-sets --validation-set-names x", "1 names"),
        ("--train-data-path A --valid-data-path A A --multiple-validation-sets --validation-set-names x x", "distinct"),
        ("--data-path A --validation-set-names x", "needs --multiple-validation-sets"),
        ("--data-path A --phase-transition-iterations 5", "needs --save"),
        ("--data-path A --phase-transition-iterations 5,x --save s", "whole numbers"),
    ],
)
def test_mistakes_are_named(tmp_path, flags, message):
    prefix = write_tokens(tmp_path / "a")
    with pytest.raises(UserError, match=message):
        check_data(*run(*(prefix if word == "A" else word for word in flags.split())))
