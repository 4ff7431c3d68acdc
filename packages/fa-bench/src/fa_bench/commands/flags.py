"""The flags that several subcommands share."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from fa_bench.measure.results import GPU_REGIMES, REFERENCE_NAMES, Regime
from fa_bench.measure.suites import SUITES
from fa_configs.architectures import HOPPER, get_architecture
from fa_configs.enums import DType, Pass
from fa_profile.command import positive_int
from fa_profile.output import file_in

T = TypeVar("T")


def one(read: Callable[[str], T]) -> Callable[[str], T]:
    """An argparse `type` that keeps the message of `read`'s error."""

    def read_one(text: str) -> T:
        try:
            return read(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read_one


def list_of(read: Callable[[str], T]) -> Callable[[str], list[T]]:
    """An argparse `type` for a comma-separated list."""
    return lambda text: [one(read)(item) for item in text.split(",")]


def words(meanings: dict[str, T]) -> Callable[[str], list[T]]:
    """An argparse `type` for a comma-separated list of known words."""

    def read(word: str) -> T:
        if word.lower() not in meanings:
            raise ValueError(f"expected {', '.join(meanings)}, not {word!r}")
        return meanings[word.lower()]

    return list_of(read)


def count(text: str) -> int:
    return 0 if text == "0" else positive_int(text)


def percent(text: str) -> float:
    if not 0 <= (value := one(float)(text.removesuffix("%"))) <= 100:
        raise argparse.ArgumentTypeError(f"expected a percentage from 0 to 100, not {text!r}")
    return value


def _window(text: str) -> tuple[int, int]:
    left, *right = list_of(lambda bound: -1 if bound == "-1" else count(bound))(text)
    if len(right) > 1:
        raise argparse.ArgumentTypeError(f"expected LEFT or LEFT,RIGHT, not {text!r}")
    return left, right[0] if right else 0


def add_kernel_flags(
    parser: argparse.ArgumentParser, versions: bool = True, default: str = "the library's choice"
) -> None:
    parser.add_argument(
        "--kernels",
        action="append",
        default=[],
        metavar="NAME",
        help="a config's name, a set (see `fa-bench list`), a tile shape such as 128,64"
        + (", or your own function as mine.py:attend" if versions else "")
        + f"; repeat it for more (default: $KERNELS, else {default})",
    )
    if versions:
        parser.add_argument(
            "--version", help="steps: src_15, a folder such as ./my_step, a list, or all"
        )
    parser.add_argument(
        "--dtype",
        type=list_of(DType.parse),
        help="bf16, fp16, fp8 or a list (default: those of the chosen kernels, else bf16)",
    )


def add_size_flags(parser: argparse.ArgumentParser, seq_lens: Sequence[int]) -> None:
    sizes = list_of(positive_int)
    lengths = ",".join(map(str, seq_lens))
    parser.add_argument("--seq-lens", type=sizes, help=f"lengths (default: {lengths})")
    parser.add_argument(
        "--d-heads", type=sizes, help="head sizes (default: those of the chosen kernels, else 128)"
    )
    parser.set_defaults(usual_seq_lens=seq_lens)


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--causal", action="store_true", help="a causal mask")
    add("--masks", type=words({"full": False, "causal": True}), help="full,causal sweeps both")
    add("--window", type=_window, metavar="LEFT[,RIGHT]", help="keys seen; RIGHT defaults to 0")
    add(
        "--pass",
        dest="passes",
        type=words({each.value: each for each in Pass}),
        help="forward, backward, both (forward plus backward), or a list (default: forward)",
    )
    add("--batch", type=positive_int, help="default: 16, or as many as make 65,536 tokens")
    add("--heads", type=positive_int, help="query heads (default: 16; 32 with --decode)")
    add("--kv-heads", type=positive_int, help="default: as many as heads; 8 with --decode")
    add("--queries", type=positive_int, help="query length (default: the keys'; 1 with --decode)")
    add("--d-value", type=positive_int, help="the head size of V (default: that of Q and K)")
    add("--deterministic", action="store_true", help="gradients with the same bits in every run")
    add("--ragged", type=list_of(count), metavar="LENGTHS", help="one batch of these lengths")
    add("--decode", action="store_true", help="one new token against a KV cache of each length")
    add("--fp8-cache", action="store_true", help="K and V in FP8, beside 16-bit queries")
    add("--page-sizes", type=list_of(count), help="of a paged KV cache; 0 is contiguous")
    add("--logit-std", type=list_of(float), help="standard deviations of the logits (default: 1)")


def add_suite_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", choices=SUITES, help="named workloads, of models or of a server's steps")
    add("--only", type=list_of(str), metavar="NAMES", help="these of the suite's workloads")


def add_arch_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        type=one(lambda name: get_architecture(name).name),
        help=f"such as sm_80: compile and emulate, with no GPU (default: the GPU's, else {HOPPER})",
    )


def add_timing_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--num-warmups", type=count, default=1, help="rounds not kept (default: %(default)s)")
    add("--num-repeats", type=positive_int, default=7, help="rounds kept (default: %(default)s)")
    regime = parser.add_mutually_exclusive_group()
    regime.add_argument(
        "--regime",
        type=words({each.value: each for each in GPU_REGIMES}),
        default=[Regime.RESTED],
        help="rested (the default), sustained, or both as a list",
    )
    regime.add_argument(
        "--noncu",
        dest="regime",
        action="store_const",
        const=[Regime.SUSTAINED],
        help="no flush and no rest: the sustained regime",
    )
    add_lock_flag(parser)


def add_lock_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lock-clocks", action="store_true", help="hold the GPU's clock steady meanwhile"
    )


def add_reference_flags(parser: argparse.ArgumentParser, baseline: bool = True) -> None:
    parser.add_argument(
        "--references",
        type=words({key: key for key in (*REFERENCE_NAMES, "none")}),
        help=f"any of {', '.join(REFERENCE_NAMES)}, or none",
    )
    if baseline:
        parser.add_argument(
            "--baseline", metavar="TEXT", help="part of its name (default: FlashAttention-2)"
        )


def add_only_flag(parser: argparse.ArgumentParser, names: list[str], usual: int = 0) -> None:
    about = f"any of {', '.join(names)} (default: {f'the first {usual}' if usual else 'all'})"
    chosen, default = words({name: name for name in names}), names[:usual] or names
    parser.add_argument("--only", type=chosen, default=default, metavar="NAMES", help=about)


def add_file_flag(parser: argparse.ArgumentParser, flag: str, name: str, about: str) -> None:
    """The file is called `name` if the flag gives a folder."""
    parser.add_argument(flag, type=partial(file_in, name=name), metavar="FILE", help=about)


def add_save_flag(parser: argparse.ArgumentParser) -> None:
    add_file_flag(parser, "--save", "results.json", "also write a JSON result file")
