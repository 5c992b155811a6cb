import pytest
import torch
import torch.nn.functional as F

from megatron.fp8lm.model.packing import Packing
from megatron.fp8lm.model.span_attention import attend_spans
from tests.fp8.measures import error
from tests.fp8lm.model.test_packing import ON_GPU, POSITIONS, heads

SPANS = range(20, 65), range(131, 160)  # they start inside a document and at one, and hold a document of one token


def visible(*, packed, window):
    """[batch, 1, queries, keys]"""
    index = torch.arange(160)
    distance = index[:, None] - index
    document = (POSITIONS == 0).cumsum(1) * packed
    return ((document[:, :, None] == document[:, None]) & (distance >= 0) & (distance < (window or 160)))[:, None]


def own(x):
    return torch.cat([x[span.start : span.stop] for span in SPANS])


def flash_by_its_definition(q, k, v, q_bounds, k_bounds, max_q, max_k, dropout, causal, debug, scale, **window):
    """What FlashAttention documents: the mask is aligned to the bottom right, and a window counts earlier keys."""

    def one(q, k, v):
        assert 0 < len(q) <= max_q and len(q) <= len(k) <= max_k and causal
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        mask = (distance >= 0) & (distance <= window.get("window_size_left", len(k)))
        return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, enable_gqa=True)

    if q_bounds is None:
        return (torch.stack([one(*row) for row in zip(q, k, v, strict=True)]).transpose(1, 2),)
    assert q_bounds.dtype == k_bounds.dtype == torch.int32 and q_bounds[0] == k_bounds[0] == 0
    parts = (x.split(bounds.diff().tolist()) for x, bounds in ((q, q_bounds), (k, k_bounds), (v, k_bounds)))
    return (torch.cat([one(*document) for document in zip(*parts, strict=True)], 1).transpose(0, 1),)


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kernel", ["fp32", "bf16", "unfused", "flash", pytest.param("cuda", marks=ON_GPU)])
def test_spans_equal_their_rows_of_masked_attention(kernel, packed, window, monkeypatch):
    if kernel == "flash":
        for module in "attention", "span_attention":
            monkeypatch.setattr(f"megatron.fp8lm.model.{module}.has_varlen_kernel", lambda *_: True)
        monkeypatch.setattr("fp8._torch_private.flash_attention_forward", flash_by_its_definition)
    device, narrow = torch.device("cuda" if kernel == "cuda" else "cpu"), kernel in ("bf16", "cuda")
    wide, (q, k, v) = heads("cpu", torch.float32), heads(device, torch.bfloat16 if narrow else torch.float32)
    mask = visible(packed=packed, window=window)
    plain = F.scaled_dot_product_attention(*(x.permute(1, 2, 0, 3) for x in wide), mask, enable_gqa=True)
    packing, backend = Packing.of(POSITIONS, device) if packed else None, "unfused" if kernel == "unfused" else "auto"
    outputs = (
        own(plain.permute(2, 0, 1, 3).flatten(2)),
        attend_spans(own(q), k, v, SPANS, 0.0, backend, packing, window=window),
    )
    for out in outputs:
        out.float().square().sum().backward()
    for expected, found in (outputs, *((a.grad, b.grad) for a, b in zip(wide, (q, k, v), strict=True))):
        assert error(found.detach().float().cpu(), expected.detach()) < (0.02 if narrow else 1e-5)


@pytest.mark.parametrize(("packed", "calls"), [(False, 2), (True, 2 * 3)])
def test_a_gpu_takes_a_span_in_one_call_or_one_a_row(packed, calls):
    (q, k, v), packing = heads("meta", torch.bfloat16), Packing.of(POSITIONS, torch.device("meta"))
    with torch.profiler.profile() as profile:
        attend_spans(own(q), k, v, SPANS, 0.1, "auto", packing if packed else None, window=7).sum().backward()
    found = {e.key: e.count for e in profile.key_averages() if "attention" in e.key and "aten" in e.key}
    assert found == {"aten::_flash_attention_forward": calls, "aten::_flash_attention_backward": calls}
    assert [x.grad.shape for x in (q, k, v)] == [x.shape for x in (q, k, v)]
