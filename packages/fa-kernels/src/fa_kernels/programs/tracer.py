"""Records what a score_mod and a mask_mod do, by calling them with stand-ins for their arguments.

That takes about a microsecond for each operation, so it happens on every call, and no change to a
closure, a global or an attribute can go unseen. What a mod computes from tensors alone simply runs.
torch.compile follows all of this, and leaves only the text and the tensors in its graph.
"""

import functools
import json
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fa_kernels.programs.operations import OPERATIONS
from fa_kernels.programs.program import CAPTURED, Captured, cannot_compile, evaluate
from fa_kernels.runtime.torch_internals import assume_constant_result, is_operator

Mod = Callable[..., Any]

_INPUTS = 5
_PLAIN_CONSTANTS = frozenset({bool, int, float})
_ARITHMETIC = {name: name for name in ("add", "sub", "mul", "pow")}
_ARITHMETIC |= {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}
_ARITHMETIC |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_ARITHMETIC |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_OTHERS = {name: name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs")}
_OPERATORS = {f"__{name}__": op for name, op in (_ARITHMETIC | _OTHERS).items()}
_OPERATORS["__invert__"] = "bitwise_not"


def trace(
    device: torch.device,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    block_size: tuple[int, int] | None = None,
    *,
    is_ours: bool = False,
) -> tuple[str, dict[str, Tensor]]:
    """The program's text, and the tensors that it reads by their names in a call.

    Our own mods ask the tape to index a tensor, and so need no help under torch.compile.
    """
    tape = _Tape(device)
    if not is_ours and tape.is_compiling:
        with _SeeIndices():
            score, mask = tape.run(score_mod, mask_mod)
    else:
        score, mask = tape.run(score_mod, mask_mod)
    if len(tape.tensors) > len(CAPTURED):
        raise ValueError(f"mods may read {len(CAPTURED)} tensors, not {len(tape.tensors)}")
    text = str(_write(tuple(tape.steps), score, mask, block_size))  # or Dynamo tries to guard it
    return text, {CAPTURED[i]: tensor for i, tensor in enumerate(tape.tensors)}


_dumps = functools.lru_cache(1024)(json.dumps)


@assume_constant_result
def _write(*parts: Any) -> str:
    return _dumps(parts)


@functools.lru_cache(1024)
def _read_type(steps: Any, step: int, kinds: tuple[tuple[str, int], ...]) -> str:
    (node,) = evaluate(steps, [step], [Captured(*kind) for kind in kinds])
    assert node is not None
    return node.dtype.replace("float", "float32")


@assume_constant_result
def _type_of(*arguments: Any) -> str:
    return _read_type(*arguments)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def kinds_of(tensors: list[Tensor]) -> tuple[tuple[str, int], ...]:
    """The first fields of a `Captured` for each."""
    return tuple([(_name_of(tensor.dtype), tensor.dim()) for tensor in tensors])


class _Tape:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_compiling = torch.compiler.is_compiling()
        self.steps: list[Any] = []
        self.tensors: list[Tensor] = []
        self.tensor_steps: list[int] = []
        self.needs_grad_mode = False

    def run(self, score_mod: Mod | None, mask_mod: Mod | None) -> tuple[Any, Any]:
        indices = Value(self, 1), Value(self, 2), Value(self, 3), Value(self, 4)
        self.needs_grad_mode = torch.is_grad_enabled()
        score = None if score_mod is None else self.result(score_mod(Value(self, 0), *indices))
        self.needs_grad_mode = False
        return score, None if mask_mod is None else self.result(mask_mod(*indices))

    def result(self, value: Any) -> Any:
        if type(value) is Value:
            return value.step
        if not isinstance(value, Tensor | numbers.Real):
            raise TypeError(f"a score_mod or mask_mod must return a number, not {value!r}")
        return self.operand(value)

    def add(self, name: str, operands: tuple[Any, ...], keywords: tuple[Any, ...] = ()) -> "Value":
        self.steps.append((name, operands, keywords))
        if self.needs_grad_mode and not torch.is_grad_enabled() and self.last_has_gradient():
            raise cannot_compile("an autograd.Function or no_grad() (use detach())")
        return Value(self, _INPUTS + len(self.steps) - 1)

    def last_has_gradient(self) -> bool:
        """Whether the last step depends on the score, or on a tensor that requires a gradient."""
        has = [True] + [False] * (_INPUTS - 1)
        for name, operands, keywords in self.steps:
            if name == "tensor":
                has.append(operands[1])
            else:
                given = [*operands, *[x for _, x in keywords]]
                has.append(name != "detach" and any(has[x] for x in given if type(x) is int))
        return has[-1]

    def record(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Value":
        if name not in OPERATIONS:
            raise cannot_compile(name)
        if name == "to":  # a device means nothing here
            if len(args) > 1 and isinstance(args[1], Value | Tensor):
                args = (args[0], args[1].dtype)
            args = (args[0], *[x for x in args[1:] if isinstance(x, torch.dtype)])
        keywords = [(key, self.operand(x)) for key, x in kwargs.items() if key != "device"]
        return self.add(name, tuple(map(self.operand, args)), tuple(keywords))

    def index(self, source: Any, indices: Any) -> "Value":
        indices = indices if type(indices) is tuple else (indices,)
        if isinstance(source, Tensor):
            operands, axes = [self.capture(source)], tuple(source.shape)
        else:
            operands, axes = [source.step], source.shape
        if any(x is Ellipsis for x in indices) and len(indices) == len(axes) + 1:
            indices = tuple([x for x in indices if x is not Ellipsis])  # it stands for no axis
        value = self.add("index", tuple(operands + [self.operand(x) for x in indices]))
        value.shape = axes[len(indices) :]
        return value

    def capture(self, tensor: Tensor) -> int:
        for i, known in enumerate(self.tensors):
            if known is tensor:
                return self.tensor_steps[i]
        step = self.add("tensor", (len(self.tensors), tensor.requires_grad)).step
        self.tensors.append(tensor)
        self.tensor_steps.append(step)
        return step

    def operand(self, x: Any) -> Any:
        """Constants carry their type, since 1, 1.0 and True are equal as keys."""
        if type(x) is Value:
            return x.step
        # A short way for host time. Under torch.compile, a plain number may be a symbol.
        if type(x) in _PLAIN_CONSTANTS and not self.is_compiling:
            return type(x).__name__, x
        if isinstance(x, Tensor):
            if x.dim() == 0 and x.device != self.device and x.is_cpu and not x.requires_grad:
                return self.operand(x.item())  # as PyTorch, too, lets it join tensors on a GPU
            is_single = x.dim() > 0 and x.numel() == 1
            return self.index(x, (0,) * x.dim()).step if is_single else self.capture(x)
        if isinstance(x, bool | numpy.bool_):
            return "bool", bool(x)
        if isinstance(x, int | numpy.integer | torch.SymInt):
            return "int", operator.index(x)
        if isinstance(x, float | numpy.floating):
            return "float", float.fromhex(float(x).hex())  # which torch.compile makes a constant
        if isinstance(x, torch.dtype):
            return "str", _name_of(x)
        if x is None or isinstance(x, str):
            return "str", x
        if isinstance(x, tuple | list) and all(type(size) is int for size in x):
            return "size", tuple(x)
        raise cannot_compile(f"an operand of type {type(x).__name__}")


class Value:
    """Stands for a tensor of one element, or for one that is only partly indexed."""

    shape: tuple[int, ...] = ()
    __array_ufunc__ = None  # so that NumPy's scalars leave an operation to us

    def __init__(self, tape: _Tape, step: int) -> None:
        self.tape, self.step = tape, step

    @property
    def device(self) -> torch.device:
        return self.tape.device

    @property
    def dtype(self) -> torch.dtype:
        kinds = kinds_of(self.tape.tensors)
        dtype: torch.dtype = getattr(torch, _type_of(tuple(self.tape.steps), self.step, kinds))
        return dtype

    def __getitem__(self, indices: Any) -> "Value":
        return self.tape.index(self, indices)

    def __iter__(self) -> Iterator["Value"]:
        if not self.shape:
            raise cannot_compile("a loop over a single number")
        return iter([self[i] for i in range(self.shape[0])])

    def __len__(self) -> int:
        if not self.shape:
            raise cannot_compile("len(), torch.tensor() or torch.as_tensor() of a single number")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise cannot_compile("Python's if, and, or, not, min or max (use torch.where, &, | or ~)")

    def __index__(self) -> NoReturn:
        raise cannot_compile("an index or a score as a Python number (math.*, a list or a slice)")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else cannot_compile(name)

    def where(self, condition: Any, other: Any) -> "Value":
        return self.tape.record("where", (condition, self, other), {})

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        tape = _find_tape((*args, *kwargs.values()))
        assert tape is not None
        if name == "__getitem__":
            return tape.index(*args)
        if function is Tensor.where:
            args = (args[1], args[0], *args[2:])
        elif is_operator(function):
            name = str(function)  # a custom operator may share the name of one that we know
        return tape.record(_OPERATORS.get(name, name), args, kwargs)


def _find_tape(args: Any) -> _Tape | None:
    for x in args:
        if type(x) is Value:
            return x.tape
        if type(x) in (tuple, list) and (tape := _find_tape(x)) is not None:
            return tape
    return None


class _SeeIndices(TorchFunctionMode):
    """torch.compile does not look for `__torch_function__` inside a tuple of indices."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and (tape := _find_tape(args[1:])) is not None:
            return tape.index(*args)
        return function(*args, **(kwargs or {}))


def _method(name: str) -> Callable[..., Value]:
    return lambda self, *args, **kwargs: self.tape.record(name, (self, *args), kwargs)


def _infix(name: str) -> Callable[..., Value]:
    return lambda self, other: self.tape.add(name, (self.step, self.tape.operand(other)))


def _reflected(name: str) -> Callable[..., Value]:
    return lambda self, other: self.tape.add(name, (self.tape.operand(other), self.step))


for _name in OPERATIONS.keys() - {"where"}:
    setattr(Value, _name, _method(_name))
for _name, _op in _OPERATORS.items():
    setattr(Value, _name, (_method if _op in ("neg", "pos", "abs", "bitwise_not") else _infix)(_op))
for _name, _op in _ARITHMETIC.items():
    setattr(Value, f"__r{_name}__", _reflected(_op))
