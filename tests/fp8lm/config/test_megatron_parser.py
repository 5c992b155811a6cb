"""Every flag of Megatron-LM's own parser is classified. The parser is in megatron-core's wheel from 0.17 on."""

import argparse
import enum
import importlib.util

import pytest

from megatron.fp8lm.config import RunConfig
from megatron.fp8lm.config.arguments import Arguments
from megatron.fp8lm.config.flags import FLAGS, HINTS, RENAMED
from megatron.fp8lm.config.megatron_only import FEATURES, MEGATRON_ONLY, OF_THE_MODEL
from megatron.fp8lm.config.refusals import explain_unknown
from megatron.fp8lm.errors import UserError
from megatron.fp8lm.mcore_compat import import_core
from tests.fp8lm.command_lines import SMALLEST, refusal, resolved

# Megatron refuses these itself, and names their successors.
RETIRED = {"--batch-size", "--warmup", "--model-parallel-size"}
# One quoted list there; here also its entries as separate words.
ALSO_SEVERAL = {"--step-batch-size-schedule"}


@pytest.fixture(scope="module")
def actions():
    """By each of its spellings."""
    if importlib.util.find_spec("megatron.training") is None:
        pytest.skip("this megatron-core has no megatron.training")
    import_core()
    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(argparse.ArgumentParser(add_help=False))
    return {name: action for action in parser._actions for name in action.option_strings}


def ours(name):
    return FLAGS.get(RENAMED.get(name, name)) or MEGATRON_ONLY.get(name, [None])[0]


def word(value):
    return value.name if isinstance(value, enum.Enum) else str(value)


def outcome(flags):
    try:
        return resolved(flags)
    except UserError as error:
        return str(error)


def test_no_flag_is_left_out(actions):
    assert len(actions) > 900
    assert {name for name in actions if ours(name) is None} == RETIRED
    assert all("is refused: use --" in refusal(f"{name} 1") for name in RETIRED)


def test_each_flag_takes_as_many_values_as_in_megatron(actions):
    theirs = {
        name: {None: 1, "+": "many", "*": "many"}.get(action.nargs, action.nargs) for name, action in actions.items()
    }
    counts = {name: flag.count if flag.kind else 0 for name in actions if (flag := ours(name))}
    assert {name for name, count in counts.items() if count != theirs[name]} == ALSO_SEVERAL


def test_every_default_can_be_spelt_out(actions):
    defaults = {
        name: word(action.default)
        for name, action in actions.items()
        if action.nargs is None and action.default is not None and name not in SMALLEST.split()
    }
    del defaults["--transformer-impl"]  # at O0 it needs Transformer Engine
    outcomes = {name: outcome(f"{name} '{value}'") for name, value in defaults.items()}
    assert len(outcomes) > 250
    assert {name: result for name, result in outcomes.items() if not isinstance(result, RunConfig)} == {}


def test_every_choice_works_or_says_what_it_would_have_done(actions):
    unexplained = {}
    for name, action in actions.items():
        flag = ours(name)
        for value in map(word, action.choices or ()) if flag else ():
            try:
                flag.kind(value)
            except ValueError:
                if "it would have" not in (message := refusal(f"{name} {value}")):
                    unexplained[name, value] = message
    assert unexplained == {}


def test_each_flag_has_one_class():
    names = [flag.name for feature in FEATURES for flag in (*feature.switch_flags, *feature.option_flags)]
    names += [flag.name for flag in HINTS]
    assert len(names) == len(set(names))


def test_a_refusal_says_what_the_flag_would_have_done_and_never_to_remove_it():
    for name, (flag, feature) in MEGATRON_ONLY.items():
        if flag in feature.switch_flags:
            message = refusal(f"{name} 7" if flag.kind else name)
            assert f"it would have {feature.effect}" in message
            assert ("defines the model" in message) == (feature in OF_THE_MODEL)
            assert "remove it" not in message + explain_unknown(name)[0]


def test_an_option_is_refused_once_its_feature_is_implemented_and_on():
    args = Arguments(["--moe-latent-size", "2"])
    args.take({"num_experts": 8})
    args.judge_unimplemented()
    assert args.errors[0].startswith("--moe-latent-size 2 is refused") and not args.without_effect
