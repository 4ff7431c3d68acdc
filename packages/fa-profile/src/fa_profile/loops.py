"""Finds a kernel's main loop among its spin-waits, producer loops and loops over work items."""

import re
from collections.abc import Callable, Sequence

from fa_profile.command import CommandError
from fa_profile.sass import Instruction, SassKernel

_TARGET = re.compile(r"\b0x([0-9a-f]+)$")


class NoLoopError(CommandError, ValueError):
    """The kernel has no main loop."""


def main_loop(kernel: SassKernel) -> tuple[Instruction, ...]:
    """The innermost loop that holds MMAs, from its head to the branch back.

    Of several, it is the one with the most MMAs, then the shortest: the unmasked one. Code that
    the compiler moved out of line is left out. With no MMA, it is the longest innermost loop.
    """
    code = kernel.instructions
    if _count_mmas(code):
        loops = _innermost_loops(code, lambda body: any(map(_is_mma, body)))
        if not loops:
            raise NoLoopError(f"no loop of {kernel.name} holds its MMAs")
        return max(loops, key=lambda body: (_count_mmas(body), -len(body)))
    loops = _innermost_loops(code, lambda body: len(body) > 1)
    if not loops:
        raise NoLoopError(f"{kernel.name} has no loop")
    return max(loops, key=len)


def _is_mma(instruction: Instruction) -> bool:
    return instruction.opcode.endswith("MMA")  # HMMA, HGMMA, UTCHMMA; not HFMA2.MMA


def _count_mmas(code: Sequence[Instruction]) -> int:
    return sum(map(_is_mma, code))


def _innermost_loops(
    code: tuple[Instruction, ...], qualifies: Callable[[Sequence[Instruction]], bool]
) -> list[tuple[Instruction, ...]]:
    """The qualifying loops inside which no other qualifying loop ends."""
    loops = []
    previous_end = -1
    for end, head in _branch_targets(code).items():
        if previous_end < head <= end:
            body = code[head : end + 1]
            # A cold path ends in a backward branch too, but its target does not lead to it.
            if qualifies(body) and shortest_path(body):
                loops.append(body)
                previous_end = end
    return loops


def _branch_targets(code: Sequence[Instruction]) -> dict[int, int]:
    """From the index of each branch that stays inside `code` to the index of its target."""
    index_of = {instruction.address: index for index, instruction in enumerate(code)}
    return {
        index: index_of[int(target[1], 16)]
        for index, instruction in enumerate(code)
        if instruction.opcode == "BRA"
        and (target := _TARGET.search(instruction.operands))
        and int(target[1], 16) in index_of
    }


def shortest_path(loop: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """The fewest instructions that lead from a loop's head to its end; none if no way does.

    That leaves out what an iteration can branch around, such as a rare rescale.
    """
    targets = _branch_targets(loop)
    came_from = {0: -1}
    queue = [0]
    for index in queue:
        following = index + 1 if _falls_through(loop[index]) else None
        for successor in (targets.get(index), following):
            if successor is not None and successor < len(loop) and successor not in came_from:
                came_from[successor] = index
                queue.append(successor)
    path = []
    index = len(loop) - 1
    while index in came_from:
        path.append(loop[index])
        index = came_from[index]
    return tuple(reversed(path))


def _falls_through(instruction: Instruction) -> bool:
    if instruction.predicate:
        return True
    if instruction.opcode == "BRA":
        return "," in instruction.operands  # `BRA P2, 0x100` and `BRA.DIV UR4, 0x100` may not jump
    return instruction.opcode not in ("EXIT", "RET")
