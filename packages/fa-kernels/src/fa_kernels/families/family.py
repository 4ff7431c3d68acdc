"""What every family of kernels answers: which config, which source and which launch."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from fa_configs.backward import BackwardKernelConfig
from fa_configs.config import KernelConfig
from fa_configs.enums import Pass
from fa_configs.identity import KernelIdentity
from fa_configs.traits import Traits
from fa_kernels.compiler.source import KernelSource
from fa_kernels.features.feature import Sizes
from fa_kernels.problem.binding import Binding
from fa_kernels.problem.call import Call
from fa_kernels.problem.params import BackwardParams, Schedule
from fa_kernels.problem.source import problem_source
from fa_kernels.runtime.launch import BoundKernel, Launch


class Splitting(NamedTuple):
    """How the keys of a tile are shared among CTAs."""

    splits: int = 1  # of every tile; with a plan, the most
    planned: bool = False  # a kernel decides for each sequence, from its real lengths
    split_tiles: int = 0  # with a plan, the most of one head, counting each split


class Grid(NamedTuple):
    """The forward kernel's schedule, and the last fields of its `Launch`."""

    schedule: Schedule
    blocks: int
    cluster_size: int = 1
    uses_counter: bool = False
    starts_early: bool = False


class Template(NamedTuple):
    header: str
    name: str  # of a C++ template that takes Config and Traits
    params: type[ctypes.Structure]


class Family(ABC):
    templates: ClassVar[Mapping[Pass, Template]]
    dq_vector: ClassVar[int]  # the floats that a thread adds to dQ's sums at once

    # Choosing a kernel, once for each kind of call.

    def trim(self, config: KernelConfig, call: Call, traits: Traits) -> KernelConfig:
        """A default or tuned config, without what no length of this call would use."""
        return config

    def forward_traits(self, call: Call, config: KernelConfig, traits: Traits) -> Traits:
        return traits

    def trim_backward(self, config: BackwardKernelConfig, traits: Traits) -> BackwardKernelConfig:
        """Any config, without the techniques that this kind of call cannot use."""
        return config

    def for_program(
        self, default: KernelConfig, traits: Traits, has_score: bool, may_be_flat: bool
    ) -> KernelConfig:
        """The forward default for a call with a mask or score function."""
        return default

    def for_long_score(self, default: BackwardKernelConfig) -> BackwardKernelConfig:
        return default

    def can_keep_scores(self, config: KernelConfig) -> bool:
        """Whether the backward kernel can have S at hand beside dP, as some programs need."""
        return True

    def folds_stats(self, config: BackwardKernelConfig) -> bool:
        """Whether the preprocess kernel is to write its results as an operand too."""
        return False

    def backward_traits(self, traits: Traits) -> Traits:
        return traits

    def ctas_per_sm(self, kernel: KernelIdentity, arch: str) -> int:
        return 1

    def tile_costs(self, kernel: KernelIdentity) -> dict[int, float]:
        """For each height that a launch may give its tiles, their time in rows of a full tile."""
        return {kernel.config.B_r: kernel.config.B_r}

    def only_reads(self, kernel: KernelIdentity) -> bool:
        """Whether half of the SMs, running this forward kernel, would keep the memory busy."""
        return False

    def ctas_per_block(self, config: BackwardKernelConfig) -> int:
        """How many CTAs of the backward kernel share the columns of one block of keys."""
        return 1

    def ends_of_dq(self, config: BackwardKernelConfig) -> tuple[bool, bool]:
        """Whether the main backward kernel starts dQ's sums, and whether it finishes them."""
        return False, False

    def source(self, kernel: KernelIdentity) -> KernelSource:
        config, traits = kernel.config, kernel.traits
        template = self.templates[config.PASS]
        return problem_source(
            symbol=kernel.symbol,
            header=template.header,
            kernel=f"{template.name}<Config, Traits>",
            structs={"Config": config, "Traits": traits},
            params=template.params,
            threads=config.threads_for(traits),
            shared_bytes=config.shared_bytes(traits),
        )

    def bind_forward(  # noqa: B027
        self, binding: Binding, call: Call, kernel: KernelIdentity, q: str
    ) -> None:
        """Binds what the params have besides a `Problem`. `q` names the queries."""

    @abstractmethod
    def bind_backward(self, call: Call, source: KernelSource, config: KernelConfig) -> BoundKernel:
        """The main kernel of the backward pass."""

    def bind_dq(self, call: Call, config: KernelConfig, traits: Traits) -> BoundKernel | None:
        """The kernel that makes dQ of a slab of dS, if the config has one."""
        return None

    # Sizing a launch, for each new shape: a few microseconds in all.

    def check_sizes(self, call: Call, kernel: KernelIdentity, sizes: Sizes) -> None:  # noqa: B027
        """Raises `ValueError` for lengths that the kernel cannot take."""

    def appends_itself(self, call: Call, kernel: KernelIdentity, sizes: Sizes) -> bool:
        """Whether the forward kernel writes the new keys and values, given `params.new_rows`."""
        return False

    def guess_plan(  # noqa: B027
        self, call: Call, params: Any, cut: Splitting, cache_batch: int
    ) -> None:
        """Tells a kernel that only reads what it may fetch before its plan is ready."""

    def fixed_row_stride(self, call: Call, tensors: Mapping[str, Any]) -> int:
        """The forward kernel's trait `row_stride`."""
        return 0

    @abstractmethod
    def forward_grid(
        self, call: Call, kernel: KernelIdentity, batch: int, seq_q: int, keys: int, cut: Splitting
    ) -> Grid:
        """It is memoised. `keys` is the longest sequence's, rounded up."""

    @abstractmethod
    def backward_launch(
        self, call: Call, config: BackwardKernelConfig, kernel: BoundKernel, params: BackwardParams
    ) -> Launch: ...
