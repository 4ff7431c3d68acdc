"""What a feature declares. docs/contributing.md walks through adding one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from fa_configs.traits import DENSE

Axes = tuple[str, ...]  # names of sizes; a name means the same size in every tensor of a call


class Sizes(NamedTuple):
    batch: int
    heads: int
    d_head: int
    seq_q: int  # of each sequence, or of the whole of a ragged batch
    seq_k: int  # the same; with a cache, no fewer than a sequence has
    longest_keys: int  # of one sequence; for a ragged batch, only the caller's hint
    capacity: int  # the keys that one sequence has room for
    appended: int
    longest_queries: int  # as longest_keys


class Option(NamedTuple):
    """An argument that is not a tensor. None stands for the default."""

    name: str
    kind: type  # bool, int or float
    default: Any
    label: str = ""  # what the public functions call it, if not `name`

    @property
    def keyword(self) -> str:
        return self.label.partition("[")[0] or self.name


@dataclass(frozen=True)
class TensorArgument:
    """An optional tensor. Kernels get a pointer of the same name, to contiguous rows."""

    name: str
    shapes: tuple[Axes, ...]  # one for each rank that it may have
    dtype: str = "float32"  # to which a float32 argument of any other floating type is cast
    strides: Mapping[str, str] = field(default_factory=dict)  # a param for each of these axes
    learnable: bool = False  # the backward pass leaves its gradient in "d_<name>"

    @property
    def takes_any_strides(self) -> bool:
        return all(axis in self.strides for shape in self.shapes for axis in shape)


class Param(NamedTuple):
    """A field of `Problem` in the kernels. It is 0 while its feature is off."""

    name: str
    ctype: Any
    value: Callable[[Any, Sizes], Any]  # of the `Options` and the sizes


class Feature:
    """An option of attention that changes its result. Defining a subclass registers it."""

    number: ClassVar[int]  # in order of arrival, which is that of the operators' arguments
    trait: ClassVar[str]  # the field of `Traits` that compiles it into a kernel
    is_for_training: ClassVar[bool] = False  # so flash_attn_with_kvcache does not take it
    options: ClassVar[tuple[Option, ...]] = ()
    tensors: ClassVar[tuple[TensorArgument, ...]] = ()
    params: ClassVar[tuple[Param, ...]] = ()

    def __init_subclass__(cls) -> None:
        if not hasattr(DENSE, cls.trait):
            raise TypeError(f"{cls.__name__} needs a field {cls.trait!r} in fa_configs' Traits")
        if not {"prepare", "modify", "hides", "extra_logit", "reweigh"} & vars(cls).keys():
            raise TypeError(
                f"{cls.__name__} needs a formula: prepare, modify, hides, extra_logit or reweigh"
            )

    def is_on(self, options: Any, tensors: Collection[str]) -> bool:
        is_set = any(getattr(options, each.name) != each.default for each in self.options)
        return is_set or any(tensor.name in tensors for tensor in self.tensors)

    def needs_trait(self, options: Any) -> bool:
        """Asked only while the feature is on."""
        return True

    def check(self, options: Any) -> None:
        """Raises `ValueError` for a bad value. Types and shapes are checked already."""

    def reach(self, options: Any) -> tuple[int | None, int | None]:
        """The furthest that any query sees to the left and to the right. None is no bound."""
        return None, None

    def first_key(self, options: Any, position: int) -> int:
        """The leftmost key that a query at this position may see."""
        left = self.reach(options)[0]
        return 0 if left is None else position - left

    # The formula, for `reference.Formula`, whose fields are the public functions' arguments.
    # `positions` is a column of the queries' positions, and `keys` a row of the keys' indices.

    def prepare(self, formula: Any, name: str, rows: Any) -> Any:
        """The values that "q", "k" or "v" stands for. `rows` is (batch, seq, heads, d)."""
        return rows

    def modify(self, formula: Any, logits: Any, positions: Any, keys: Any) -> Any:
        return logits

    def hides(self, formula: Any, positions: Any, keys: Any) -> Any:
        """True where a query does not see a key, or None."""

    def extra_logit(self, formula: Any) -> Any:
        """One for each head, which joins every row's denominator, or None."""

    def reweigh(
        self, formula: Any, weights: Any, batch: Any, head: Any, query: Any, key: Any
    ) -> Any:
        """After the softmax. The four indices count from 0, and broadcast to the weights."""
        return weights
