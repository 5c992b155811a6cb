"""The one table of moved names. Programs and pickled models that use an old import path or name keep working.

An old module is answered by a stand-in that forwards to the new one, and nothing is imported until it is asked for.
A module that is still there, and has lost or renamed a name, sets `__getattr__ = forwarding(__name__)`.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import CodeType, MappingProxyType, ModuleType
from typing import Any

# An old module, and the one that has its names now.
MODULES = MappingProxyType(
    {
        "fp8.accumulator": "fp8.parameter.main_grad",
        "fp8.activations": "fp8.linear.activations",
        "fp8.adapters": "fp8.conversion.guards",
        "fp8.clipping": "fp8.optimizer.clipping",
        "fp8.compiled_activations": "fp8.linear.compiled",
        "fp8.compiled_linear": "fp8.linear.compiled",
        "fp8.conversion": "fp8.conversion.modules",
        "fp8.coverage": "fp8.conversion.summary",
        "fp8.distributed.autoscale": "fp8.optimizer.autoscale",
        "fp8.distributed.buckets": "fp8.optimizer.data_parallel",
        "fp8.distributed.gradients": "fp8.optimizer.reductions",
        "fp8.distributed.pending": "fp8.distributed.link",
        "fp8.distributed.placement": "fp8.optimizer.sharding",
        "fp8.distributed.plans": "fp8.optimizer.plans",
        "fp8.distributed.reduction": "fp8.distributed.channel",
        "fp8.distributed.shares": "fp8.optimizer.sharding",
        "fp8.distributed.weights": "fp8.optimizer.gathers",
        "fp8.fp4.outliers": "fp8.fp4.packing",
        "fp8.fp4.products": "fp8.fp4.gemms",
        "fp8.fp4.selftest": "fp8.selftest.fp4_cases",
        "fp8.history": "fp8.linear.scaling",
        "fp8.initialization": "fp8.conversion.initialize",
        "fp8.kernels.producer_arguments": "fp8.kernels.arguments",
        "fp8.kernels.producer_operands": "fp8.kernels.operands",
        "fp8.kernels.summed_product": "fp8.kernels.gemm",
        "fp8.kernels.tables": "fp8.kernels.multi_tensor",
        "fp8.linear": "fp8.linear.function",
        "fp8.linear_steps": "fp8.linear.function",
        "fp8.masters": "fp8.parameter.masters",
        "fp8.matmul": "fp8.kernels.gemm",
        "fp8.mirror": "fp8.parameter.mirror",
        "fp8.mxfp8": "fp8.kernels.mxfp8",
        "fp8.optimizer": "fp8.optimizer.adamw",
        "fp8.optimizer_state": "fp8.optimizer.state_dict",
        "fp8.parameter": "fp8.parameter.tensors",
        "fp8.producers": "fp8.linear.fused_casts",
        "fp8.products": "fp8.linear.gemms",
        "fp8.reversion": "fp8.conversion.initialize",
        "fp8.saving": "fp8.linear.saving",
        "fp8.scaling": "fp8.linear.scaling",
        "fp8.selftest.comparison": "fp8.selftest.harness",
        "fp8.selftest.operands": "fp8.selftest.harness",
        "fp8.slot": "fp8.parameter.state",
        "fp8.sources": "fp8.linear.fused_casts",
        "fp8.state_view": "fp8.optimizer.state_view",
        "fp8.stored": "fp8.parameter.stored",
        "fp8.summary": "fp8.conversion.summary",
        "fp8.transfers": "fp8.kernels.transfers",
        "fp8.updates": "fp8.optimizer.updates",
        "fp8.wrappers": "fp8.conversion.guards",
        "megatron.fp8lm.checkpoint.placement": "megatron.fp8lm.checkpoint.manifest",
        "megatron.fp8lm.checkpoint.stock": "megatron.fp8lm.checkpoint.megatron_format.index",
        "megatron.fp8lm.checkpoint.torch_dist": "megatron.fp8lm.checkpoint.megatron_format.torch_dist",
        "megatron.fp8lm.config.engine": "megatron.fp8lm.config.transformer_engine",
        "megatron.fp8lm.config.inference": "megatron.fp8lm.inference.flags",
        "megatron.fp8lm.config.inheritance": "megatron.fp8lm.checkpoint.inheritance",
        "megatron.fp8lm.config.tuning": "megatron.fp8lm.sft.flags",
        "megatron.fp8lm.core_releases": "megatron.fp8lm.mcore_compat",
        "megatron.fp8lm.data.json_records": "megatron.fp8lm.data.records",
        "megatron.fp8lm.exchange": "megatron.fp8lm.convert",
        "megatron.fp8lm.exchange.architectures": "megatron.fp8lm.convert.architectures",
        "megatron.fp8lm.exchange.exporting": "megatron.fp8lm.convert.exporting",
        "megatron.fp8lm.exchange.for_megatron": "megatron.fp8lm.convert.for_megatron",
        "megatron.fp8lm.exchange.importing": "megatron.fp8lm.convert.importing",
        "megatron.fp8lm.exchange.mapping": "megatron.fp8lm.convert.mapping",
        "megatron.fp8lm.exchange.published": "megatron.fp8lm.convert.published",
        "megatron.fp8lm.exchange.staging": "megatron.fp8lm.convert.staging",
        "megatron.fp8lm.exchange.tokenizer_files": "megatron.fp8lm.convert.tokenizer_files",
        "megatron.fp8lm.exchange.verification": "megatron.fp8lm.convert.verification",
        "megatron.fp8lm.model.elementwise": "megatron.fp8lm.model.norm",
        "megatron.fp8lm.model.engine": "megatron.fp8lm.model.transformer_engine",
        "megatron.fp8lm.model.engine_config": "megatron.fp8lm.model.transformer_engine",
        "megatron.fp8lm.model.halves": "megatron.fp8lm.model.fused",
        "megatron.fp8lm.model.partition": "megatron.fp8lm.model.parameters",
        "megatron.fp8lm.parallel.connections": "megatron.fp8lm.parallel.topology",
        "megatron.fp8lm.parallel.copies": "megatron.fp8lm.parallel.shared_grads",
        "megatron.fp8lm.planning.prices": "megatron.fp8lm.planning.cost",
        "megatron.fp8lm.planning.state": "megatron.fp8lm.planning.trace",
        "megatron.fp8lm.preprocess.records": "megatron.fp8lm.data.records",
        "megatron.fp8lm.report": "megatron.fp8lm.metrics.html",
        "megatron.fp8lm.report.chart": "megatron.fp8lm.metrics.html.chart",
        "megatron.fp8lm.report.command": "megatron.fp8lm.metrics.html.command",
        "megatron.fp8lm.report.health_map": "megatron.fp8lm.metrics.html.health_map",
        "megatron.fp8lm.report.page": "megatron.fp8lm.metrics.html.page",
        "megatron.fp8lm.report.runs": "megatron.fp8lm.metrics.html.runs",
        "megatron.fp8lm.report.summary": "megatron.fp8lm.metrics.html.summary",
        "megatron.fp8lm.report.units": "megatron.fp8lm.metrics.html.units",
        "megatron.fp8lm.reporting": "megatron.fp8lm.metrics",
        "megatron.fp8lm.reporting.console": "megatron.fp8lm.metrics.console",
        "megatron.fp8lm.reporting.health_figures": "megatron.fp8lm.metrics.health_figures",
        "megatron.fp8lm.reporting.metrics_file": "megatron.fp8lm.metrics.metrics_file",
        "megatron.fp8lm.reporting.metrics_reader": "megatron.fp8lm.metrics.metrics_reader",
        "megatron.fp8lm.reporting.reporter": "megatron.fp8lm.metrics.reporter",
        "megatron.fp8lm.reporting.reports": "megatron.fp8lm.metrics.reports",
        "megatron.fp8lm.reporting.scalars": "megatron.fp8lm.metrics.tensorboard_events",
        "megatron.fp8lm.reporting.tensorboard_events": "megatron.fp8lm.metrics.tensorboard_events",
        "megatron.fp8lm.reporting.wandb_relay": "megatron.fp8lm.metrics.wandb_relay",
        "megatron.fp8lm.reporting.wandb_run": "megatron.fp8lm.metrics.wandb_run",
        "megatron.fp8lm.training.self_test": "megatron.fp8lm.training.process",
        "megatron.fp8lm.tuning": "megatron.fp8lm.sft",
        "megatron.fp8lm.tuning.boundaries": "megatron.fp8lm.sft.boundaries",
        "megatron.fp8lm.tuning.conversations": "megatron.fp8lm.sft.conversations",
        "megatron.fp8lm.tuning.datasets": "megatron.fp8lm.sft.datasets",
        "megatron.fp8lm.tuning.marks": "megatron.fp8lm.sft.conversations",
        "megatron.fp8lm.tuning.rows": "megatron.fp8lm.sft.rows",
        "megatron.fp8lm.tuning.template": "megatron.fp8lm.sft.template",
        "megatron.fp8lm.tuning.unused": "megatron.fp8lm.sft.datasets",
        "benchmarks.checkpoint_size": "benchmarks.footprint.checkpoint_size",
        "benchmarks.fault_injection": "benchmarks.resilience.fault_injection",
        "benchmarks.fp4_ablation": "benchmarks.fp4.ablation",
        "benchmarks.fp4_cost": "benchmarks.fp4.cost",
        "benchmarks.fp4_fidelity": "benchmarks.fp4.fidelity",
        "benchmarks.fp4_values": "benchmarks.fp4.values",
        "benchmarks.gemm_error": "benchmarks.loss.gemm_error",
        "benchmarks.health_cost": "benchmarks.speed.health_cost",
        "benchmarks.host_time": "benchmarks.speed.host_time",
        "benchmarks.hugging_face_parity": "benchmarks.fine_tuning.hugging_face_parity",
        "benchmarks.instruction_tuning": "benchmarks.fine_tuning.instruction_tuning",
        "benchmarks.kernel_speed": "benchmarks.speed.kernels",
        "benchmarks.kill_and_resume": "benchmarks.resilience.kill_and_resume",
        "benchmarks.lambada": "benchmarks.fine_tuning.lambada",
        "benchmarks.large_model": "benchmarks.footprint.large_model",
        "benchmarks.layer_trace": "benchmarks.speed.layer_trace",
        "benchmarks.loss_ablation": "benchmarks.loss.ablation",
        "benchmarks.loss_accumulation": "benchmarks.loss.accumulation",
        "benchmarks.loss_continued": "benchmarks.loss.continued",
        "benchmarks.loss_levels": "benchmarks.loss.sizes",
        "benchmarks.loss_parallel": "benchmarks.loss.sizes",
        "benchmarks.loss_plot": "benchmarks.loss.plot",
        "benchmarks.loss_seeds": "benchmarks.loss.sizes",
        "benchmarks.loss_stress": "benchmarks.loss.ablation",
        "benchmarks.memory": "benchmarks.footprint.memory",
        "benchmarks.namespaces": "benchmarks.communication.namespaces",
        "benchmarks.nccl_check": "benchmarks.communication.nccl_check",
        "benchmarks.optimizer_launches": "benchmarks.speed.optimizer_launches",
        "benchmarks.pages": "benchmarks.footprint.pages",
        "benchmarks.parity": "benchmarks.loss.parity",
        "benchmarks.plain_gpt": "benchmarks.loss.plain_gpt",
        "benchmarks.plan_accuracy": "benchmarks.footprint.plan_accuracy",
        "benchmarks.pretrained": "benchmarks.fine_tuning.pretrained",
        "benchmarks.reader_cost": "benchmarks.speed.reader_cost",
        "benchmarks.reduction_error": "benchmarks.communication.reduction_error",
        "benchmarks.replicas": "benchmarks.communication.replicas",
        "benchmarks.rlhf": "benchmarks.fine_tuning.rlhf",
        "benchmarks.rlhf_control": "benchmarks.fine_tuning.rlhf_control",
        "benchmarks.simulated_state": "benchmarks.loss.simulated_state",
        "benchmarks.slurm_preemption": "benchmarks.resilience.slurm_preemption",
        "benchmarks.step_speed": "benchmarks.speed.step",
        "benchmarks.traffic": "benchmarks.communication.traffic",
        "benchmarks.two_nodes": "benchmarks.communication.two_nodes",
    }
)
# An old name that did not go with its module, or that is spelt differently now, and "module:name" where it is.
NAMES = MappingProxyType(
    {
        "fp8.activations.Origin": "fp8.linear.activations:InputOrigin",
        "fp8.formats.EDGE": "fp8.formats:BLOCK_SIZE",
        "fp8.optimizer_state.check_group": "fp8.optimizer.updates:check_group",
        "fp8.optimizer_state.stored_parts": "fp8.parameter.restore:stored_parts",
        "fp8.parameter.Gradient": "fp8.parameter.main_grad:Gradient",
        "fp8.parameter.plain": "fp8.parameter.stored:plain",
        "fp8.parameter.slot_of": "fp8.parameter.state:slot_of",
        "fp8.recipe.Link": "fp8.recipe:LinkFormat",
        "fp8.selftest.comparison.Product": "fp8.selftest.harness:GemmCase",
        "fp8.selftest.operands.Operands": "fp8.selftest.harness:CaseOperands",
        "fp8.slot.empty_parameter": "fp8.parameter.tensors:empty_parameter",
        "fp8.slot.holds_root": "fp8.parameter.moments:holds_root",
        "fp8.slot.second_moment": "fp8.parameter.moments:second_moment",
        "fp8.updates.Updater": "fp8.optimizer.updates:AdamWRule",
        "fp8.slot.Slot": "fp8.parameter.state:ParameterState",
        "fp8.sources.plain": "fp8.linear.fused_casts:materialize",
        "fp8.sources.Source": "fp8.linear.fused_casts:FusedCast",
        "fp8.state_view.ParameterState": "fp8.optimizer.state_view:StateEntry",
        "megatron.fp8lm.config.layout.stage_layers": "megatron.fp8lm.config.pipeline:stage_layers",
        "megatron.fp8lm.parallel.copies.Copies": "megatron.fp8lm.parallel.shared_grads:SharedGradients",
        "megatron.fp8lm.training.loop.check_remaining": "megatron.fp8lm.training.feed:check_remaining",
        "megatron.fp8lm.training.loop.open_batches": "megatron.fp8lm.training.feed:open_batches",
        "megatron.fp8lm.training.loop.samples_needed": "megatron.fp8lm.training.feed:samples_needed",
        "megatron.fp8lm.preprocess.records.expand_paths": "megatron.fp8lm.data.input_files:expand_paths",
    }
)
_NOW_PACKAGES = frozenset({"fp8.conversion", "fp8.linear", "fp8.optimizer", "fp8.parameter"})


def _home(module: str, name: str) -> tuple[ModuleType, str]:
    """The module that holds an old name now, and what it is called there."""
    home, _, renamed = NAMES.get(f"{module}.{name}", MODULES.get(module, "")).partition(":")
    if not home:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return importlib.import_module(home), renamed or name


def forwarding(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module of this name, which finds what used to be in it."""

    def find(name: str) -> Any:
        if name == "__all__" and module in MODULES:
            home = importlib.import_module(MODULES[module])
            renamed = [old.rpartition(".")[2] for old in NAMES if old.rpartition(".")[0] == module]
            return [*(public for public in vars(home) if public[0] != "_"), *renamed]
        # `from package import submodule` asks here first, and must not import the package's other modules.
        if name.startswith("__") or (module in _NOW_PACKAGES and importlib.util.find_spec(f"{module}.{name}")):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if f"{module}.{name}" in MODULES:
            return importlib.import_module(f"{module}.{name}")
        return getattr(*_home(module, name))

    return find


class _StandIn(ModuleType):
    """Writes are forwarded too, so that patching an old name changes what runs."""

    def __getattr__(self, name: str) -> Any:
        return forwarding(self.__name__)(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or isinstance(value, _StandIn):  # the import system's own records
            super().__setattr__(name, value)
        else:
            setattr(*_home(self.__name__, name), value)

    def __delattr__(self, name: str) -> None:
        delattr(*_home(self.__name__, name))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name not in MODULES or name in _NOW_PACKAGES:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=any(old.startswith(f"{name}.") for old in MODULES))

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in has no code."""

    def get_code(self, name: str) -> CodeType:
        """What `python -m OLD` runs."""
        return compile(f"import runpy; runpy.run_module({MODULES[name]!r}, None, '__main__', True)", name, "exec")


def serve() -> None:
    """Let `import` find the old modules. The finder knows only the names in the table.

    It comes first, because an upgraded checkout keeps a moved package's folder for its `__pycache__`.
    """
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
