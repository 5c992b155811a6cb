import random

import pytest

from fp8.optimizer.sharding import place


def loads(matrices, ranks):
    cuts = place(matrices, ranks)
    return [sum(cut[rank] * matrix[1] for cut, matrix in zip(cuts, matrices, strict=True)) for rank in range(ranks)]


def transformer(vocabulary, layer, vectors):
    shapes = [*vocabulary, *(layer + [(1, size) for size in vectors]) * 32]
    return [(rows, columns, False) for rows, columns in shapes]


GPT_7B = transformer(
    [(50304, 4096)], [(12288, 4096), (4096, 4096), (16384, 4096), (4096, 16384)], [4096] * 6 + [12288, 16384]
)
LLAMA_7B = transformer(
    [(32000, 4096)] * 2, [(12288, 4096), (4096, 4096), (11008, 4096), (11008, 4096), (4096, 11008)], [4096] * 2
)


@pytest.mark.parametrize("matrices", [GPT_7B, LLAMA_7B])
def test_7b_models_balance_within_two_percent_on_32_ranks(matrices):
    held = loads(matrices, 32)
    assert max(held) < 1.02 * min(held)


def test_any_shapes_balance_within_one_stripe_and_no_block_is_cut():
    draw = random.Random(0)
    for _ in range(1500):
        ranks, height = draw.choice([1, 2, 3, 4, 5, 7, 8, 13, 32]), draw.choice([100, 600, 5000])
        widths = [draw.randint(1, 3000) for _ in range(draw.randint(1, 4))]
        count = draw.randint(1, 30)
        matrices = [(draw.choice([1, 128, draw.randint(1, height)]), draw.choice(widths), False) for _ in range(count)]
        for (rows, _, _), cut in zip(matrices, place(matrices, ranks), strict=True):
            assert len(cut) == ranks and sum(cut) == rows and min(cut) >= 0
            assert all(share % 128 == 0 for share in [share for share in cut if share][:-1])
        held = loads(matrices, ranks)
        assert max(held) - min(held) <= max(min(rows, 128) * columns for rows, columns, _ in matrices)


def test_matrices_with_one_scale_go_whole_and_largest_first_to_the_least_loaded_rank():
    matrices = [(rows, 10, True) for rows in (300, 700, 200, 500, 400)]
    assert place(matrices, 2) == [(300, 0), (700, 0), (0, 200), (0, 500), (0, 400)]
    assert place([], 3) == []
