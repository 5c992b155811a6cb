import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.fp8lm.model.embedding import Table
from megatron.fp8lm.model.parameters import Partition
from tests.fp8.measures import randn

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
WORDS = 5000


def table_gradient(ids, grad):
    table = Table(Partition((WORDS, 8)), 0.02, None)
    table.weight = torch.zeros(WORDS, 8, dtype=torch.bfloat16, device=grad.device, requires_grad=True)
    return torch.autograd.grad(table(ids.to(grad.device)), table.weight, grad)[0]


@pytest.mark.parametrize(("device", "tokens"), [("cpu", 2048), ("cpu", 3073), pytest.param("cuda", 3072, marks=ON_GPU)])
def test_a_frequent_tokens_gradient_is_rounded_once(device, tokens):
    ids = torch.where(torch.arange(tokens) % 4 > 0, 77, torch.arange(tokens) * 13 % WORDS)[:, None]
    grad = (randn(tokens, 1, 8) * 8 + 3).round().bfloat16()  # whole numbers, so FP32 sums are exact in any order
    exact = torch.zeros(WORDS, 8).index_add_(0, ids[:, 0], grad[:, 0].float())
    assert torch.equal(table_gradient(ids, grad.to(device)).cpu(), exact.bfloat16())


@pytest.mark.parametrize(("tokens", "summed"), [(3072, (torch.float32, 3072)), (3073, (torch.bfloat16, WORDS))])
def test_a_gpu_widens_only_the_sums_that_its_kernel_would_not_and_never_the_whole_table(tokens, summed):
    seen = []

    class Sums(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.ops.aten.embedding_dense_backward.default:
                seen.append((result.dtype, len(result)))
            return result

    with Sums():
        table_gradient(torch.zeros(tokens, 1).long(), torch.empty(tokens, 1, 8, dtype=torch.bfloat16, device="meta"))
    assert seen == [summed]
