"""The kernels of previous_kernels: their sources, and the calls that they can take."""

from typing import TYPE_CHECKING

from fa_configs.config import KernelConfig
from fa_configs.identity import KernelIdentity
from fa_configs.steps import LADDER_D_HEAD, PORTABLE_STEP
from fa_configs.traits import DENSE
from fa_kernels.compiler.source import KernelSource, instantiate
from fa_kernels.planning.params import PortableForwardParams

if TYPE_CHECKING:
    from fa_kernels.planning.call import Call  # it imports torch, which compiling does not need

_REMEDY = f"src_{PORTABLE_STEP} and later steps have no such limit"


def source_for(identity: KernelIdentity) -> KernelSource:
    config, version = identity.config, identity.version
    if identity.traits != DENSE:
        traits = ", ".join(name for name, value in vars(identity.traits).items() if value)
        raise ValueError(f"{version} computes only plain attention, without {traits}; {_REMEDY}")
    return instantiate(
        symbol=identity.symbol,
        header=f"previous_kernels/{version}/step.cuh",
        kernel=f"fa::ladder::Kernel<fa::ladder::{version}::Step, Config>",
        structs={"Config": config},
        params=PortableForwardParams,
        threads=config.threads,
        shared_bytes=config.shared_bytes(),
    )


def check_call(call: "Call", config: KernelConfig) -> None:
    """These kernels check no bounds, so every tile must be full."""
    config.validate()
    if broken := [
        *(
            f"{name} must be {LADDER_D_HEAD} wide, not {width}"
            for name, width in (("q and k", call.d_head), ("v", call.d_value))
            if width != LADDER_D_HEAD
        ),
        *(
            f"the {name} length must be a positive multiple of {field} = {tile}, not {length}"
            for name, length, field, tile in (
                ("query", call.seq_q, "B_r", config.B_r),
                ("key", call.seq_k, "B_c", config.B_c),
            )
            if length == 0 or length % tile
        ),
    ]:
        raise ValueError(f"for {call.options.version}, {'; '.join(broken)}; {_REMEDY}")
