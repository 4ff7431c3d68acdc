"""Finds the ways in which a changed step could pass without its change having run."""

from fa_bench.measure.building import Builds, ptx_of
from fa_bench.measure.kernels import Kernel
from fa_configs.steps import get_step
from fa_configs.workload import Workload
from fa_kernels.tools import CSRC, KernelSource, Target, included_headers, plan
from fa_profile.command import warn


def warn_of_idle_changes(builds: Builds, target: Target, shipped_too: bool = False) -> None:
    """For the users' own steps. Each step is judged at the first config that it runs."""
    firsts: dict[str, tuple[Workload, Kernel, KernelSource]] = {}
    for workload, built in builds.items():
        for kernel, build in built.items():
            if kernel.version and build:
                firsts.setdefault(kernel.version, (workload, kernel, build.compiled.source))
    for version, (workload, kernel, source) in firsts.items():
        step = get_step(version)
        if step.folder:
            included = included_headers(source.text, [step.folder.path, CSRC])
            for header in sorted(step.folder.headers - included.keys()):
                warn(f"{header} is not included, so it has no effect on {step.name}")
        parent = step.parent if step.folder or shipped_too else None
        if parent and not Kernel(kernel.config, parent.name).refusal(workload, target.arch):
            theirs = plan(workload, target, kernel.config, parent.name)[-1]
            if ptx_of(source, target.arch) == ptx_of(theirs, target.arch):
                warn(f"{step.name} compiles to the same code as {parent.name}, at {kernel.config}")
