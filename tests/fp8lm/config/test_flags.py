import json
import random
import re
import shlex
from pathlib import Path

import pytest

from megatron.fp8lm.config import RunConfig, help_text, parse
from megatron.fp8lm.config.flags import FLAGS, HINTS, RENAMED
from megatron.fp8lm.config.values import Choice, Integer, Real
from megatron.fp8lm.errors import UserError
from tests.fp8lm.command_lines import DATA, MODEL, SMALLEST, refusal, resolved


def sample_words(flag):
    """Values for a flag, at least one of which is not its default."""
    if flag.kind is None:
        return [[]]
    if isinstance(flag.kind, Choice):
        return [[option] for option in flag.kind.options]
    if isinstance(flag.kind, Integer):
        return [[str(value)] * (3 if flag.count == 3 else 1) for value in (2, 4, 11, 128)]
    return [["0.0005"], ["0.5"]] if isinstance(flag.kind, Real) else [["0:4"], ["90,10"]]


def outcome(words):
    try:
        return parse([*shlex.split(SMALLEST), *words], 1)
    except UserError as error:
        return str(error)


@pytest.mark.parametrize("name", [name for name, flag in FLAGS.items() if flag not in HINTS])
def test_no_flag_is_dropped_silently(name):
    flag = FLAGS[name]
    if isinstance(flag.kind, Choice) and len(flag.kind.options) == 1:
        assert name in outcome([name, "2"])
    elif flag.sets and flag.sets[1] is False and name.replace("--no-", "--") in FLAGS:
        turned_on = ["--preset", "gpt-13b", "--dry-run", "--gpus", "2"]
        assert outcome([*turned_on, name]) != outcome(turned_on)
    elif name == "--mock-data":
        assert name in refusal(base=f"{MODEL} --train-iters 1 --vocab-size 9")
    else:
        levels = (["--opt-level", "O0"], ["--opt-level", "O3"], [])
        assert any(outcome([*at, name, *words]) != outcome(at) for at in levels for words in sample_words(flag))


def test_hints_change_nothing_and_are_listed_once():
    hints = " ".join(shlex.join([flag.name, *sample_words(flag)[0]]) for flag in HINTS)
    config = resolved(f"{hints} {hints}")
    (notice,) = config.notices
    assert [re.split("[ ,.]", notice).count(flag.name) for flag in HINTS] == [1] * len(HINTS)
    assert config.to_dict() | {"notices": ()} == resolved().to_dict()


@pytest.mark.parametrize(
    "flags",
    [
        "--ckpt-format torch",
        "--mtp-num-layers 0",
        "--moe-router-topk 2",
        "--softmax-type vanilla",
        "--glu-linear-offset 0",
        "--exit-signal SIGTERM",
        "--rotary-base 10000",
        "--fp8-recipe delayed",
        "--fp8-margin 0",
        "--no-fp8-wgrad",
        "--num-query-groups 4",
        "--account-for-loss-in-pipeline-split",
    ],
)
def test_a_value_that_leaves_a_feature_off_is_listed(flags):
    config = resolved(flags)
    assert flags in config.notices[0]
    assert config.to_dict() | {"notices": ()} == resolved().to_dict()


def test_the_last_value_of_a_refused_flag_counts():
    assert "--mtp-num-layers 0" in resolved("--mtp-num-layers 2 --mtp-num-layers 0").notices[0]
    assert "several tokens ahead" in refusal("--mtp-num-layers 0 --mtp-num-layers 2")


def test_a_negative_count_of_validation_batches_means_none():
    assert resolved("--eval-iters -1") == resolved("--eval-iters 0")


def test_use_checkpoint_args_leaves_a_first_launch_to_its_flags(tmp_path):
    flags = f"--load {tmp_path}/run --save {tmp_path}/run --use-checkpoint-args"
    assert "--use-checkpoint-args (--load holds no checkpoint yet)" in resolved(flags).notices[0]
    assert "holds no checkpoint" in refusal(f"{flags} --save {tmp_path}/other")


def test_a_pretrained_checkpoint_counts_until_load_has_one(tmp_path):
    flags = f"--load {tmp_path} --save {tmp_path} --pretrained-checkpoint base"
    assert resolved(flags).checkpoint == resolved(f"--load base --finetune --save {tmp_path}").checkpoint
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    assert resolved(flags).checkpoint == resolved(f"--load {tmp_path} --save {tmp_path}").checkpoint


def test_defaults_are_megatrons():
    config = resolved(world_size=4)
    assert (config.model.ffn_hidden_size, config.model.kv_channels, config.model.num_query_groups) == (256, 16, 4)
    assert (config.optimizer.adam_beta2, config.optimizer.weight_decay, config.training.seed) == (0.999, 0.01, 1234)
    assert (config.precision.opt_level, config.precision.dtype, config.training.batches.largest) == ("O0", "fp32", 8)
    assert config.data.split == "969,30,1"
    assert resolved("--swiglu --hidden-size 4096").model.ffn_hidden_size == 10880
    assert config.notices == ()


def test_the_last_value_counts_in_either_spelling():
    assert resolved("--seed 1 --seed=2").training.seed == 2


def test_a_config_survives_json():
    config = resolved("--opt-level O4 --global-batch-size 8 --rampup-batch-size 2 2 50 --use-flash-attn")
    assert RunConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize(
    ("older", "current"),
    [
        ("--fp8-hybrid", "--fp8-format hybrid"),
        ("--msamp", "--opt-level O3"),
        ("--msamp --msamp-opt-level O2", "--opt-level O2"),
        ("--data-impl mmap", ""),
        ("--checkpoint-activations", "--recompute-granularity full --recompute-method uniform"),
        ("--recompute-activations", "--recompute-granularity selective"),
        ("--use-rotary-position-embeddings --no-position-embedding", "--position-embedding-type rope"),
        ("--load d --override-opt_param-scheduler", "--load d --override-opt-param-scheduler"),
    ],
)
def test_older_spellings_mean_the_same(older, current):
    assert resolved(older) == resolved(current)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--hiden-size 64", "did you mean --hidden-size?"),
        ("--num_layers 2", "did you mean --num-layers?"),
        ("--untie", "did you mean --untie-embeddings-and-output-weights?"),
        ("--xyzzy", "--help"),
        ("--rotary-interleaved", "It defines the model"),
        ("--softmax-impl x", "--help"),
        ("--load-optim", "--help"),
        ("--numlayers 2", "did you mean --num-layers?"),
        ("--lr-warmup-steps 2", "use --lr-warmup-iters"),
        ("--zero-stage 1", "--use-distributed-optimizer"),
        ("--deepspeed_config ds.json", "--use-distributed-optimizer"),
        ("--fp4-param-gather", "--fp4-param-gather is refused"),
        ("--wandb-name n", "did you mean --wandb-exp-name?"),
        ("--optimizer sgd", "use --optimizer adam"),
        ("--fim-data --fim-rate 0.5", "filling in the middle"),
        ("--fim-rate", "a value is missing"),
        ("--min-lr nan", "--min-lr nan: give a finite number"),
        ("--min-lr -1e-3", "--min-lr -1e-3: give a finite number"),
        ("--clip-grad inf", "--clip-grad inf"),
        ("--hidden-dropout 1", "below 1"),
        ("--num-workers -1", "the least is 0"),
        ("--seed 1.5", "whole number"),
        ("--seed", "a value is missing"),
        ("--save ''", "empty"),
        ("--swiglu true", "takes no value"),
        ("--rampup-batch-size 2 2", "takes 3 values"),
        ("--rotary-base 5", "needs --position-embedding-type rope"),
        ("--num-query-groups 2", "needs --group-query-attention"),
        ("--gpus 8", "needs --dry-run"),
        ("--finetune", "needs --load"),
        ("--split 9,x", "--split 9,x"),
        ("--split 0,1,0", "the first above 0"),
        ("--data-path d", "exclude each other"),
        ("--tokenizer-type Llama2Tokenizer", "needs --tokenizer-model"),
        ("--profile --profile-step-start 12", "is not after"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(flags, expected):
    message = refusal(flags)
    assert expected in message
    assert "\n" not in message


def test_all_mistakes_come_together():
    lines = refusal("--hiden-size 3 --adam-beta1 2 --fp16 --opt-level O1 --global-batch-size 3").splitlines()
    assert lines[0] == "4 mistakes in the flags"
    assert [line.split()[0] for line in lines[1:]] == ["--hiden-size", "--adam-beta1", "--fp16", "--global-batch-size"]


def test_a_misspelt_flag_is_not_also_reported_missing():
    assert "required" not in refusal(base=f"{MODEL} {DATA} --train-iter 5")


def test_random_command_lines_resolve_or_are_refused_by_flag():
    generator = random.Random(0)
    names, accepted = [name for name, flag in FLAGS.items() if flag not in HINTS], 0
    for _ in range(1500):
        words = []
        for name in generator.sample(names, generator.randint(1, 4)):
            words += [name, *generator.choice([*sample_words(FLAGS[name]) * 4, ["0"], ["1"], []])]
        result = outcome(words)
        accepted += isinstance(result, RunConfig)
        assert isinstance(result, RunConfig) or "--" in result
    assert accepted > 200


def test_help_lists_every_flag():
    assert set(FLAGS) <= set(help_text().split())


def test_the_manual_names_only_flags_that_exist_until_it_lists_refusals():
    manual = (Path(__file__).parents[3] / "docs" / "flags.md").read_text().partition("## Accepted with no effect")[0]
    assert set(re.findall(r"--[a-z][a-z0-9-]*[a-z0-9](?![\w*-])", manual)) <= {*FLAGS, *RENAMED, "--help"}
