"""The sources of kernels that take a `Problem`, with the features' part of it written out."""

import functools
import re
from typing import Any

from fa_configs.traits import Traits
from fa_kernels.compiler.headers import CSRC, included_headers
from fa_kernels.compiler.source import KernelSource, instantiate
from fa_kernels.features.feature import Feature
from fa_kernels.problem.params import FEATURE_FIELDS

_MEMBERS = "".join(f"  {cpp_type} {name};\n" for name, _, cpp_type in FEATURE_FIELDS)
_FEATURE_PARAMS = f"namespace fa {{\nstruct FeatureParams {{\n{_MEMBERS}}};\n}}"


def problem_source(**arguments: Any) -> KernelSource:
    return instantiate(preamble=_FEATURE_PARAMS, **arguments)


def require_carried(features: list[Feature], traits: Traits, *sources: KernelSource) -> None:
    """A pass that never reads a feature would ignore it, and give a wrong answer."""
    if sources[0].own_dirs:
        return  # a user's step takes no features, and the compiler names its mistakes better
    for feature in features:
        names = [f".{param.name}" for param in feature.params]
        names += [f".{tensor.name}" for tensor in feature.tensors]
        names += [f"Traits::{feature.trait}"] * getattr(traits, feature.trait)
        for name in names:
            if not any(name in _names_read_by(source) for source in sources):
                raise NotImplementedError(
                    f"the feature {type(feature).__name__} is declared, but "
                    f"{sources[0].symbol} never reads {name}"
                )


@functools.cache
def _names_read_by(source: KernelSource) -> set[str]:
    code = re.sub("//.*", "", "\n".join(included_headers(source.text, [CSRC]).values()))
    return set(re.findall(r"(?:\.|Traits::)\w+", code))
