import dataclasses
import re

import pytest

from fp8.recipe import choices
from megatron.fp8lm.metrics.health_figures import advice
from megatron.fp8lm.metrics.reporter import Reporter
from megatron.fp8lm.metrics.reports import TENSORS, Figures, Health
from tests.fp8lm.command_lines import resolved
from tests.fp8lm.metrics.samples import STEP

RUNS = [f"--fp8-recipe {name}" for name in choices()["scaling"] if name != "auto"]
RUNS += ["", "--fp8-format hybrid", "--fp4-recipe nvfp4", "--fp4-recipe dge-occ --fp4-scaling tensor"]
RUNS += ["--main-grads-dtype bf16 --grad-link-format bf16", "--fp8-grad-reduce autoscale"]


@pytest.mark.parametrize("flags", RUNS)
def test_every_flag_that_is_advised_is_accepted_and_changes_the_run(flags):
    flags = f"--bf16 --opt-level O3 {flags}"
    recipe = resolved(flags).precision.recipe
    said = " ".join(advice(part, recipe) for part in (*TENSORS, "gradients"))
    for name, value in re.findall(r"(--[\w-]+) ([\w-]+)", said):
        if name == "--grad-link-format" and "autoscale" in flags:
            value += " --fp8-grad-reduce all-to-all"
        assert resolved(f"{flags} {name} {1 if name == '--fp8-margin' else value}").precision.recipe != recipe
    assert ("blockwise" in said) == (not recipe.blockwise)


@pytest.mark.parametrize("scaling", ["blockwise", "tensorwise"])
def test_a_runs_warnings_follow_its_recipe(scaling, capsys):
    health = Health({"decoder.layers.0.mlp.linear_fc1": {"input": Figures(3.0, 0.0, 0.0)}}, {})
    with Reporter(resolved(f"--opt-level O2 --fp8-recipe {scaling}"), is_writer=True) as reporter:
        reporter.step(dataclasses.replace(STEP, health=health))
    said = capsys.readouterr().out
    assert "3.0 dB" in said and ("blockwise" in said) == (scaling == "tensorwise")
