"""Every private PyTorch name that the library and the trainer use: the list to check against a new PyTorch.

Names are bound and not wrapped, so that using one costs no Python call. A private attribute of an object is read
through an `attrgetter`. tests/test_torch_private.py checks that each exists, and that no other file has one.
"""

from __future__ import annotations

from operator import attrgetter
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_C: Any = torch._C

# Tensor subclasses, dispatch and compilation.
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
disabled_torch_function = _C._disabled_torch_function_impl
DisableTorchFunction = _C.DisableTorchFunction
DisableTorchFunctionSubclass = _C.DisableTorchFunctionSubclass
dispatch_stack_length = _C._len_torch_dispatch_stack
disable_dynamo = torch._disable_dynamo
is_alias_of = _C._is_alias_of
use_count = torch.Tensor._use_count  # type: ignore[attr-defined]
tensor_version = attrgetter("_version")
view_base = attrgetter("_base")
storage_identity = attrgetter("_cdata")
operator_schema = attrgetter("_schema")

# Autograd.
queue_callback = torch.autograd.Variable._execution_engine.queue_callback
current_autograd_node = _C._current_autograd_node
will_execute_node = _C._will_engine_execute_node
top_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks

# Operators.
foreach_copy_ = torch._foreach_copy_
scaled_grouped_mm = torch._scaled_grouped_mm  # F.scaled_grouped_mm runs the same kernels, and cannot be traced
assert_async = torch._assert_async
unsafe_view = torch.ops.aten._unsafe_view
flash_attention_forward = torch.ops.aten._flash_attention_forward
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
cuda_efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention

# Devices.
cpu_has_avx512_bf16 = torch.cpu._is_avx512_bf16_supported
current_raw_stream: Any = _C._cuda_getCurrentRawStream if torch.backends.cuda.is_built() else None

# Modules and optimizers. The getters give the object's own dictionary or bound method.
ConvNd = torch.nn.modules.conv._ConvNd
own_parameters = attrgetter("_parameters")
own_modules = attrgetter("_modules")
state_dict_hooks = attrgetter("_state_dict_hooks")
forward_pre_hooks = attrgetter("_forward_pre_hooks")
call_hooks = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
apply_method = attrgetter("_apply")
load_method = attrgetter("_load_from_state_dict")
save_hooks = attrgetter("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
load_hooks = attrgetter("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")

# Distributed.
active_ddp_module = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module
abort_process_group = dist.distributed_c10d._abort_process_group


def fake_store() -> Any:
    """The store of a fake process group. Importing it registers the backend "fake"."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def storage_info(file: str, start: int, length: int) -> Any:
    """Where a chunk lies, as the index of a `torch.distributed.checkpoint` records it. That package is slow to load."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, start, length)


# Names that cannot be bound, because they are overridden, set, or compared as strings where they are used.
# They are listed under the class or the namespace that must still know them.
SPELLED_OUT = MappingProxyType(
    {
        "torch.ops:aten": (
            "_amp_foreach_non_finite_check_and_unscale_",
            "_foreach_add_",
            "_foreach_copy_",
            "_foreach_div_",
            "_foreach_mul_",
            "_foreach_norm",
            "_foreach_zero_",
            "_grouped_mm",
            "_scaled_grouped_mm",
            "_scaled_mm",
            "_scaled_mm_v2",
            "_to_copy",
            "_unsafe_view",
        ),
        "torch:Tensor": ("_backward_hooks", "_post_accumulate_grad_hooks"),
        "torch:UntypedStorage": ("_share_fd_cpu_", "_share_filename_cpu_"),
        "torch.nn:Module": ("_apply", "_is_replica", "_load_from_state_dict"),
        "torch.nn:Parameter": ("_is_param",),
        "torch.nn.parallel:DistributedDataParallel": ("_ddp_params_and_buffers_to_ignore",),
        "torch.distributed.fsdp:FSDPModule": ("_get_fsdp_state",),
        "torch.optim.lr_scheduler:LRScheduler": ("_opt_called",),
    }
)
