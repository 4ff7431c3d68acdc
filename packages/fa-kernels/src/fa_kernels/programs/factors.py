"""Constant factors at the two ends of a score_mod, as in `30 * tanh(score / 30)`.

The kernels multiply before and after the function anyway, so there they cost nothing.
"""

from typing import NamedTuple

from fa_kernels.programs.derivative import derivative
from fa_kernels.programs.expression import SCORE, Node, nodes_of

_LARGEST = 2.0**10  # so that moving a factor makes nothing overflow


class Factored(NamedTuple):
    """The logit is `outer * core`. That reads the score only through `scaled`, `inner * score`."""

    outer: float
    core: Node
    inner: float
    scaled: Node

    @property
    def slope(self) -> Node:
        """The logit's derivative by the score."""
        return derivative(self.core, self.scaled) * (self.outer * self.inner)


def factored(logit: Node) -> Factored:
    outer, core = _split(logit)
    users = [node for node in nodes_of(core) if SCORE in node.args]
    if len(users) == 1 and (split := _split(users[0]))[1] is SCORE:
        return Factored(outer, core, split[0], users[0])
    return Factored(outer, core, 1.0, SCORE)


def _split(node: Node) -> tuple[float, Node]:
    """A positive factor, and the rest."""
    factor, rest = 1.0, node
    if node.op in ("mul", "divide"):
        a, b = node.args
        if b.op == "constant" and b.value:
            factor, rest = b.value if node.op == "mul" else 1 / b.value, a
        elif a.op == "constant" and node.op == "mul":
            factor, rest = a.value, b
    return (factor, rest) if 1 / _LARGEST <= factor <= _LARGEST else (1.0, node)
