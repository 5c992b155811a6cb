"""What an H100 accepts, restated from PyTorch's CUDA sources. Meta tensors are checked; real ones are also computed.

`scaled_mm` follows `_scaled_mm_cuda_v2_out` and its recipes in ScaledBlas.cpp, and cuBLASLt's alignment rules.
`check_flash` follows `can_use_flash_attention` in sdp_utils.cpp, and the kernel's 16-byte loads. `check_cudnn`
follows `can_use_cudnn_attention` there. The grouped GEMMs follow GroupedBlas.cpp, and the kernels that set up their
groups, in GroupMMCommon.cuh and in FBGEMM.
"""

import torch
import torch.nn.functional as F

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TENSOR, TILES, SQUARES = F.ScalingType.TensorWise, F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128


def _aligned(tensor):
    """The allocator's blocks are aligned, so the offset decides."""
    return tensor.storage_offset() * tensor.element_size() % 16 == 0


def _column_major(scale, height, width):
    return scale.shape == (height, width) and (scale.stride() == (1, height) or (width, *scale.stride()) == (1, 1, 1))


def scaled_mm(a, b, scale_a, recipe_a, scale_b, recipe_b, bias=None, output_dtype=torch.bfloat16):
    (m, k), n, blocks = a.shape, b.shape[1], -(-a.shape[1] // 128)
    assert b.shape[0] == k and k % 16 == 0 and n % 16 == 0 and m and n and k, "sizes"
    assert a.stride(1) == 1 and a.stride(0) >= k and b.stride(0) == 1 and b.stride(1) >= k, "row by column"
    assert a.stride(0) % 16 == 0 and b.stride(1) % 16 == 0, "leading dimensions"
    assert all(map(_aligned, (a, b, scale_a, scale_b))), "addresses"
    assert {a.dtype, b.dtype} in ({E4M3}, {E4M3, E5M2}) and scale_a.dtype == scale_b.dtype == torch.float32, "types"
    assert output_dtype in (torch.bfloat16, torch.float16, torch.float32), "output"
    if bias is not None:
        assert bias.dtype == output_dtype != torch.float32 and bias.shape == (n,), "bias"
        assert bias.is_contiguous() and _aligned(bias), "bias layout"
    if recipe_a == TENSOR:
        assert recipe_b == TENSOR and scale_a.numel() == scale_b.numel() == 1, "one scale each"
    else:
        assert a.dtype == b.dtype == E4M3 and recipe_a == TILES and recipe_b in (TILES, SQUARES), "block recipes"
        assert m % 8 == 0 and _column_major(scale_a, m, blocks), "scales of a"
        grid = (n, blocks) if recipe_b == TILES else (-(-blocks // 4) * 4, -(-n // 128))
        assert _column_major(scale_b, *grid), "scales of b"
    if a.is_meta:
        return torch.empty(m, n, dtype=output_dtype, device="meta")
    if recipe_a == TILES:
        scale_a = scale_a.repeat_interleave(128, 1)[:, :k]
        scale_b = scale_b.t() if recipe_b == TILES else scale_b.repeat_interleave(128, 1)[:, :n]
        scale_b = scale_b.repeat_interleave(128, 0)[:k]
    return ((a.float() * scale_a) @ (b.float() * scale_b) + (0 if bias is None else bias.float())).to(output_dtype)


def check_flash(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """Tensors are [batch, heads, sequence, channels]."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16), "types"
    assert q.dim() == 4 and k.shape == v.shape and len(q) == len(k) and attn_mask is None, "shapes"
    assert q.shape[3] == k.shape[3] <= 256 and q.shape[3] % 8 == 0, "channels, which would be refused or padded"
    assert q.shape[1] == k.shape[1] or (enable_gqa and q.shape[1] % k.shape[1] == 0), "heads"
    assert not is_causal or q.shape[2] == k.shape[2], "a causal mask needs equal lengths"
    for x in (q, k, v):
        strides = [stride for stride, size in zip(x.stride()[:3], x.shape, strict=False) if size > 1]
        assert x.stride(3) == 1 and _aligned(x) and not any(stride % 8 for stride in strides), "strides"


def check_cudnn(q, k, v, **options):
    """cuDNN's attention is SDPA's first choice on an H100. It asks all that FlashAttention does, and more."""
    check_flash(q, k, v, **options)
    assert q.shape[3] <= 128, "channels, of which more depend on cuDNN's release"
    assert k.shape[2] > 1 and max(q.shape[:2]) < 1 << 16, "sizes"


def _check_grouped(a, b, offs):
    """Returns each group's rows or columns. A group without any would be left unwritten."""
    assert offs.dtype == torch.int32 and offs.dim() == 1 and len(offs) < 1024 and a.dim() == 2, "offsets"
    for x in (a, b):
        assert 1 in x.stride()[-2:] and _aligned(x), "layout"
        assert all(stride == 1 or stride * x.element_size() % 16 == 0 for stride in x.stride()), "strides"
    spans = list(map(slice, [0, *offs.tolist()], offs.tolist()))
    assert all(span.stop > span.start and span.stop % 16 == 0 for span in spans), "groups"
    assert spans[-1].stop == a.shape[b.dim() == 2], "what lies beyond the last group is left unwritten"
    return spans


def grouped_mm(a, b, *, offs):
    assert a.dtype == b.dtype == torch.bfloat16, "types"
    spans = _check_grouped(a, b, offs)
    if b.dim() == 2:
        return torch.stack([a[:, span].float() @ b[span].float() for span in spans]).bfloat16()
    return torch.cat([a[span].float() @ matrix.float() for span, matrix in zip(spans, b, strict=True)]).bfloat16()


def _mx_values(data, scales, start):
    """A row-major matrix times the swizzled scales from byte `start` on."""
    rows, columns = torch.arange(len(data))[:, None], torch.arange(data.shape[1]) // 32
    atoms = rows // 128 * -(-data.shape[1] // 128) + columns // 4
    places = start + atoms * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + columns % 4
    return data.float() * 2.0 ** (scales.view(torch.uint8).view(-1)[places].float() - 127)


def scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype):
    """Scales for each row, or Blackwell's MXFP8. Each group finds its own as the kernels' set-up code does."""
    assert a.dtype == b.dtype == E4M3 and out_dtype == torch.bfloat16 and scale_a.dtype == scale_b.dtype, "types"
    assert a.stride(1) == 1 and b.stride(-2) == 1 and not (b.shape[-1] % 16 or b.shape[-2] % 16), "row by column"
    assert scale_a.is_contiguous() and scale_b.is_contiguous(), "scales"
    mx, m, (k, n) = scale_a.dtype == torch.float8_e8m0fnu, len(a), b.shape[-2:]
    assert not mx or (a.is_contiguous() and b.mT.is_contiguous()), "MXFP8 takes no strides"
    results = []
    for group, span in enumerate(_check_grouped(a, b, offs)):
        assert not mx or span.start % 128 == 0, "each group's scales are padded to 128"
        left, right = (a[:, span], b[span].t()) if b.dim() == 2 else (a[span], b[group].t())
        if mx:
            starts = (span.start * m, span.start * n) if b.dim() == 2 else (span.start * k, group * n * k)
            left, right = _mx_values(left, scale_a, starts[0] // 32), _mx_values(right, scale_b, starts[1] // 32)
        else:
            left = left.float() * (scale_a.view(len(offs), m)[group] if b.dim() == 2 else scale_a[span])[:, None]
            right = right.float() * scale_b.view(len(offs), n)[group, :, None]
        results.append(left @ right.t())
    return (torch.stack if b.dim() == 2 else torch.cat)(results).bfloat16()
