"""`fa-bench list`."""

import argparse
from collections.abc import Iterator

from fa_bench.commands.common import target_of
from fa_configs.architectures import HOPPER
from fa_configs.config import HALF_WIDTH, HEAD_TILES
from fa_configs.defaults import default_backward_config, default_config
from fa_configs.enums import DType
from fa_configs.sets import SET_NAMES, get_kernel_configs
from fa_configs.steps import STEPS
from fa_configs.traits import Traits
from fa_configs.tuning import read_tuning
from fa_kernels.tools import tuning_path
from fa_profile.command import printable
from fa_profile.output import Column, emit, open_output, write_note

COLUMNS = tuple(Column(key, key.title()) for key in ("topic", "name", "about", "config"))

_Entry = tuple[str, str, str | None]  # the last three columns


def run(arguments: argparse.Namespace) -> int:
    """The text is lines and no table, so that a config's name is whole and can be pasted."""
    arch = target_of(arguments).arch
    topics = {
        "sets": ("Sets, for --kernels", _sets()),
        "steps": ("Steps, for --version", _steps()),
        "defaults": (f"Defaults on {arch} in bf16", _defaults(arch)),
        "tuned": (f"Tuned configs, in {tuning_path('any').parent}", _tuned()),
    }
    chosen = {name: topics[name] for name in ([arguments.topic] if arguments.topic else topics)}
    if arguments.format != "table":
        entries = ((topic, *each) for topic, (_, found) in chosen.items() for each in found)
        keys = [column.key for column in COLUMNS]
        emit(COLUMNS, [dict(zip(keys, each, strict=True)) for each in entries], arguments)
        return 0
    with open_output(arguments) as file:
        for heading, found in chosen.values():
            write_note(f"{heading}:", file)
            lines = []
            for name, about, config in found:
                lines += [f"  {name:<9} {about}", *[f"      {config}"] * bool(config)]
            for line in lines or ["  none"]:
                if arguments.wide:
                    print(printable(line), file=file)
                else:
                    write_note(line, file, indent=8)
    return 0


def _sets() -> Iterator[_Entry]:
    for name in SET_NAMES:
        configs = get_kernel_configs(name)
        kinds = " and ".join(sorted({config.FAMILY for config in configs}))
        passes = " and ".join(sorted({config.PASS.value for config in configs}, reverse=True))
        sizes = ", ".join(map(str, sorted({config.d_head for config in configs})))
        yield name, f"{len(configs)} configs: {kinds}, {passes}, d_head {sizes}", None


def _steps() -> Iterator[_Entry]:
    return ((step.name, step.technique, str(step.config)) for step in STEPS)


def _defaults(arch: str) -> Iterator[_Entry]:
    kinds = {
        "forward": Traits(),
        "forward, causal": Traits(causal=True),
        "decoding": Traits(kv_cache=True, pack_gqa=True),
    }
    for d_head in HEAD_TILES:
        for kind, traits in kinds.items():
            yield f"d{d_head}", kind, str(default_config(arch, DType.BF16, d_head, traits))
        yield f"d{d_head}", "backward", str(default_backward_config(arch, DType.BF16, d_head))
        for kind, traits in kinds.items() if arch == HOPPER and d_head <= HALF_WIDTH else ():
            yield f"d{d_head}", f"FP8 {kind}", str(default_config(arch, DType.FP8, d_head, traits))


def _tuned() -> Iterator[_Entry]:
    for path in sorted(tuning_path("any").parent.glob("*.json")):
        for key, config in read_tuning(path).items():
            yield path.stem, key.pass_.value + ", causal" * key.causal, str(config)
