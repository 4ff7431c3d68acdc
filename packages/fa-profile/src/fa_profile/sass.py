"""Reads SASS from a cubin, a program or a listing, and counts its opcodes."""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fa_profile.inputs import InputError, as_lines, read_lines, source_name, starts_with
from fa_profile.names import display_name
from fa_profile.toolkit import find_tool

MAX_INSTRUCTIONS = 1_000_000

_BINARY_MAGICS = (b"\x7fELF", b"\x50\xed\x55\xba", b"!<arch>")  # ELF, fatbin, static library
_ADDRESS = re.compile(r"\s*/\*([0-9a-fA-F]{4,16})\*/\s*")
_INSTRUCTION = re.compile(r"\{? *(?:(@!?\w+)\s+)?([A-Z][\w.]*)([^;}]*)([;}])?")
_FUNCTION = re.compile(r"\s*(?:Function : (.+)|\.section\s+\.text\.([^,\s]+))")
_ARCH = re.compile(r"\s*(?:code for|\.target)\s+(sm_\w+)")
_LABEL = re.compile(r"(\.L\w+):")
_LABEL_USE = re.compile(r"`\((\.L\w+)\)")
_LAST_OPCODES = {"BRA", "EXIT", "RET", "NOP", "BPT"}


class Instruction(NamedTuple):
    address: int
    predicate: str  # "@!P0", or "" if it always runs
    mnemonic: str  # "IMAD.MOV.U32"
    operands: str

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]

    def __str__(self) -> str:
        return (
            f"/*{self.address:04x}*/ {self.predicate:>6} {self.mnemonic} {self.operands}".rstrip()
            + " ;"
        )


@dataclass(frozen=True)
class SassKernel:
    name: str
    arch: str | None
    instructions: tuple[Instruction, ...]  # without the padding after the last exit


def read_sass(path: str | Path, name_contains: str = "") -> list[SassKernel]:
    """The functions of a cubin, program, library or listing (from stdin for "-")."""
    lines = _disassemble(path) if starts_with(path, *_BINARY_MAGICS) else read_lines(path)
    return parse_sass(lines, source_name(path), name_contains)


def parse_sass(
    text: str | Iterable[str], source: str = "<listing>", name_contains: str = ""
) -> list[SassKernel]:
    """Reads the output of `cuobjdump -sass` or `nvdisasm`, as one string or as lines."""
    kernels: list[SassKernel] = []
    skipped: list[str] = []
    total = 0
    for kernel in _functions(as_lines(text), source):
        if name_contains not in kernel.name and name_contains not in display_name(kernel.name):
            skipped.append(kernel.name)
            continue
        kernels.append(kernel)
        total += len(kernel.instructions)
        if total > MAX_INSTRUCTIONS:
            cause = f"more than {MAX_INSTRUCTIONS:,} instructions; choose a kernel with --kernel"
            raise InputError(source, None, cause)
    if skipped and not kernels:
        cause = f"no kernel's name contains {name_contains!r}; it has {', '.join(skipped[:10])}"
        raise InputError(source, None, cause)
    if not kernels:
        cause = "no SASS; expected a cubin, or a listing from `cuobjdump -sass` or `nvdisasm`"
        raise InputError(source, None, cause)
    return kernels


def histogram(instructions: Iterable[Instruction], modifiers: bool = False) -> Counter[str]:
    """Counts by opcode (`IMAD`), or with `modifiers` by mnemonic (`IMAD.MOV.U32`)."""
    return Counter(each.mnemonic if modifiers else each.opcode for each in instructions)


def diff_histograms(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    """After minus before for each opcode that changed, the largest change first."""
    changes = Counter(after)
    changes.subtract(before)
    ranked = sorted(changes.items(), key=lambda item: (-abs(item[1]), item[0]))
    return {opcode: change for opcode, change in ranked if change}


@dataclass
class _Draft:
    name: str | None  # None for an excerpt with no heading
    arch: str | None
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # to the index of an instruction

    def finish(self, source: str, line: int) -> Iterator[SassKernel]:
        code = self.instructions
        if self.name is not None and (not code or code[-1].opcode not in _LAST_OPCODES):
            raise InputError(source, line, f"{self.name} has no end; the listing is truncated")
        if self.labels:
            code = [self.resolve(each) if "`" in each.operands else each for each in code]
        while code and _is_padding(code[-1]):
            code.pop()
        if code:
            yield SassKernel(self.name or source, self.arch, tuple(code))

    def resolve(self, instruction: Instruction) -> Instruction:
        """Spells nvdisasm's labels as addresses, as cuobjdump does."""

        def address(use: re.Match[str]) -> str:
            index = self.labels.get(use[1], len(self.instructions))
            return (
                hex(self.instructions[index].address) if index < len(self.instructions) else use[0]
            )

        return instruction._replace(operands=_LABEL_USE.sub(address, instruction.operands))


def _is_padding(instruction: Instruction) -> bool:
    jumps_to_itself = instruction[1:] == ("", "BRA", hex(instruction.address))
    return jumps_to_itself or instruction.mnemonic == "NOP"


def _functions(lines: Iterable[str], source: str) -> Iterator[SassKernel]:
    arch = None
    draft = _Draft(None, None)
    number = 0
    for number, line in enumerate(lines, 1):
        if address := _ADDRESS.match(line):
            found = _INSTRUCTION.match(line, address.end())
            if found is None:
                continue  # data, or a scheduling word
            predicate, mnemonic, operands, end = map(sys.intern, found.groups(""))
            if not end and "{" not in line:  # Maxwell and Pascal brace a dual issue
                raise InputError(source, number, "this instruction is cut short")
            if len(draft.instructions) == MAX_INSTRUCTIONS:
                raise InputError(source, number, f"more than {MAX_INSTRUCTIONS:,} instructions")
            operands = sys.intern(operands.partition("/*")[0].strip())
            draft.instructions.append(
                Instruction(int(address[1], 16), predicate, mnemonic, operands)
            )
        elif "/* 0x" in line:
            continue  # the second half of an encoding: every other line of cuobjdump's
        elif label := _LABEL.match(line):
            draft.labels[label[1]] = len(draft.instructions)
        elif function := _FUNCTION.match(line):
            yield from draft.finish(source, number)
            draft = _Draft((function[1] or function[2]).strip(), arch)
        elif target := _ARCH.match(line):
            arch = target[1]
    yield from draft.finish(source, number)


def _disassemble(path: str | Path) -> Iterator[str]:
    cuobjdump, nvdisasm = find_tool("cuobjdump"), find_tool("nvdisasm")
    if cuobjdump is None or nvdisasm is None:
        cause = (
            "disassembling needs cuobjdump and nvdisasm, from the CUDA toolkit or "
            "`pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`"
        )
        raise InputError(str(path), None, cause)
    command = [cuobjdump, "--dump-sass", os.path.abspath(path)]
    environment = {**os.environ, "NVDISASM_PATH": os.path.dirname(nvdisasm)}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=environment, errors="replace"
        ) as process,
    ):
        yield from process.stdout or ()
        if process.wait() != 0:
            errors.seek(0)
            raise InputError(str(path), None, f"cannot disassemble: {errors.read(500).strip()}")
