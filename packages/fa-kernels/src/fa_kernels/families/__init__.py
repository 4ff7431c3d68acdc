"""The families of attention kernels. Nothing here needs a GPU or torch."""

import functools
from dataclasses import replace

from fa_configs.config import KernelConfig
from fa_configs.enums import Pass
from fa_configs.identity import KernelIdentity
from fa_configs.steps import get_step
from fa_kernels.compiler.headers import CSRC
from fa_kernels.compiler.source import KernelSource
from fa_kernels.families.family import Family
from fa_kernels.families.hopper import Hopper
from fa_kernels.families.ladder import LadderStep
from fa_kernels.families.portable import Portable

FALLBACK = "portable"  # the family that runs on every GPU
_FAMILIES = {FALLBACK: Portable(), "hopper": Hopper()}
_LADDER = LadderStep()


def family_of(config: KernelConfig, version: str | None = None) -> Family:
    is_previous = version is not None and get_step(version).is_previous_kernel
    return _LADDER if is_previous else _FAMILIES[config.FAMILY]


@functools.cache
def source_for(kernel: KernelIdentity) -> KernelSource:
    """Raises `ValueError` if the config, the traits and the version do not go together."""
    config, version = kernel.config, kernel.version
    config.validate(traits=kernel.traits)
    if version is None:
        return family_of(config).source(kernel)
    if config.PASS is Pass.BACKWARD:
        raise ValueError(f"the ladder has no backward pass, so {config} takes no version")
    step = get_step(version)
    step.validate(config)
    source = family_of(config, version).source(kernel)
    if step.folder:  # a process loads each text once, so an edit must change it
        text = f"// {step.folder.digest}\n{source.text}"
        return replace(source, text=text, own_dirs=(step.folder.path,))
    if not step.is_previous_kernel and (CSRC / "previous_kernels" / version).is_dir():
        raise ValueError(
            f"previous_kernels/{version} is an mma.sync step: it needs a portable config"
        )
    return source
