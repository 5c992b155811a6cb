"""What a run tells its user: the log line, TensorBoard, a metrics file and a progress bar."""

from megatron.fp8lm.metrics.reporter import Reporter
from megatron.fp8lm.metrics.reports import StepReport

__all__ = ["Reporter", "StepReport"]
