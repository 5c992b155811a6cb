"""--phase-transition-iterations: each phase has datasets of its own, sized for it and read from their start."""

from __future__ import annotations

from dataclasses import dataclass

from megatron.fp8lm.config.schema import RunConfig


@dataclass(frozen=True)
class Phase:
    """Steps `start` + 1 to `end`. A run without transitions is one phase."""

    start: int
    end: int
    samples: int  # that its training set is built for


def phases(config: RunConfig) -> list[Phase]:
    training, data = config.training, config.data
    transitions = [step for step in data.phase_transition_iterations if step < training.train_iters]
    total = training.train_samples
    if data.phase_transition_iterations or data.dataloader_type == "cyclic":
        total = max(total, data.train_samples or 0)  # Megatron builds the last, partial batch too, which moves these
    steps = [0, *transitions, training.train_iters]
    samples = [*map(training.batches.samples_after, steps[:-1]), total]
    return [Phase(steps[at], steps[at + 1], samples[at + 1] - samples[at]) for at in range(len(steps) - 1)]


def phase_after(config: RunConfig, iteration: int) -> Phase:
    """The phase of the step that follows `iteration` steps."""
    return [phase for phase in phases(config) if phase.start <= iteration][-1]


def first_sample(config: RunConfig, iteration: int, consumed_samples: int) -> int:
    """The samples that the run had consumed when its present phase began.

    As in Megatron, the position within a phase follows from the iteration, whatever batch size earlier phases had.
    """
    if not config.data.phase_transition_iterations:
        return 0
    samples_after = config.training.batches.samples_after
    return consumed_samples - (samples_after(iteration) - samples_after(phase_after(config, iteration).start))
