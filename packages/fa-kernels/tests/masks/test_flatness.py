"""A row that interval arithmetic calls flat must be so. No kernel runs here."""

import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fa_kernels.programs.expression import KEY, QUERY, nodes_of
from fa_kernels.programs.flatness import flat_along
from fa_kernels.programs.program import read_program
from fa_kernels.programs.tracer import trace

ALIASES = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
ALIASES |= {"shift_right": operator.rshift, "floor_remainder": operator.mod}
WIDTH = 24


def evaluate(root, **inputs):
    values = {}
    for node in nodes_of(root):
        dtype = getattr(torch, node.dtype)
        if node.op in ("input", "constant"):
            value = torch.as_tensor(inputs[node.value] if node.op == "input" else node.value)
        elif node.op == "cast":
            value = values[node.args[0]]
        else:
            value = (ALIASES.get(node.op) or getattr(torch, node.op))(*map(values.get, node.args))
        values[node] = value.to(dtype)
    return values[root]


def flat_rows(term, axis):
    """Checks the rows that are said to be flat, and returns their share of those that are."""
    mod = eval(f"lambda s, b, h, i, j: s + {term}", {"torch": torch})
    score = read_program(trace(torch.device("cpu"), mod, None)[0], []).score
    if (flat := flat_along(score, axis)) is None:
        return 0
    other, first = torch.arange(0, 300, 7)[:, None, None], torch.arange(300)[:, None]
    i, j = (other, first + torch.arange(WIDTH))[:: 1 if axis is KEY else -1]
    rows = mod(torch.zeros(len(other), len(first), WIDTH), 0, 0, i, j)
    is_flat = ((rows == rows[..., :1]) | rows.isnan()).all(-1, keepdim=True)
    said = evaluate(flat, query=i[..., :1], key=j[..., :1], last=first + WIDTH - 1)
    assert not (said & ~is_flat).any()
    return (said & is_flat).sum() / is_flat.sum()


def grow(inner):
    patterns = st.sampled_from(
        [
            *("{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {n}", "{x} // {n}", "{x} % {n}"),
            *("{x}.abs()", "{x}.clamp(-9, 40)", "torch.minimum({x}, {y})", "{x} >> 5"),
            *("({x} < {y}) * 3", "({x} == {n}).long()", "(({x} != {y}) & ({x} >= {n})).long()"),
            *("(({x} > 0) ^ ({y} > {n})).long()", "torch.where({x} > {n}, {y}, 2)"),
            *("{x}.to(torch.int8).long()", "({x} / {n}).long()", "{x} * 2**56"),
            "({x}.abs() / 8).log().clamp(0, 9).long() + ({y}.abs() + 1).log2().long()",
        ]
    )
    numbers = st.sampled_from([-128, -5, 3, 100])
    return st.builds(
        lambda text, **x: f"({text.format(**x)})", patterns, x=inner, y=inner, n=numbers
    )


@settings(max_examples=150)
@given(st.recursive(st.sampled_from(["i", "j", "(j - i)"]), grow, max_leaves=8))
def test_what_is_called_flat_is_flat(term):
    flat_rows(term, KEY)
    flat_rows(term, QUERY)


@pytest.mark.parametrize("axis", [KEY, QUERY], ids=["forward", "backward"])
@pytest.mark.parametrize(
    "term",
    [
        "(j - i).clamp(-20, 20)",
        "(i // 64 == j // 64)",
        "torch.where((i - j).abs() < 9, i - j, ((i - j).abs() / 8).log().long().clamp(max=1))",
    ],
)
def test_the_usual_terms_are_found_flat(term, axis):
    assert flat_rows(term, axis) > 0.8
