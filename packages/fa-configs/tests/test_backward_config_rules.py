"""The rules, defaults and search set of the backward configs."""

from dataclasses import fields, replace
from itertools import product

import pytest

from fa_configs import DType, get_kernel_configs, parse_kernel_name_into_config
from fa_configs.architectures import ARCHITECTURES, HOPPER
from fa_configs.config import HEAD_TILES
from fa_configs.defaults import default_backward_config
from fa_configs.traits import Traits


@pytest.mark.parametrize(("arch", "d_head"), list(product(ARCHITECTURES, HEAD_TILES)))
def test_every_gpu_has_a_default_that_the_search_includes(arch, d_head):
    config = default_backward_config(arch, DType.FP16, d_head - 8)
    assert (config.d_head, config.FAMILY) == (d_head, "hopper" if arch == HOPPER else "portable")
    assert config.is_valid(arch, Traits(causal=True, varlen=True, softcap=True, sinks=True))
    assert config in get_kernel_configs("backward")
    assert parse_kernel_name_into_config(str(config)) == config


def test_the_search_varies_every_field_that_only_changes_the_speed():
    def fixed(d_head):
        configs = [
            c for c in get_kernel_configs("backward") if c.FAMILY == "hopper" and c.d_head == d_head
        ]
        return {
            f.name for f in fields(configs[0]) if len({getattr(c, f.name) for c in configs}) == 1
        }

    assert fixed(128) & fixed(256) == {"d_head", "B_r", "B_c", "deterministic"}


def test_a_family_can_be_asked_for():
    assert default_backward_config(HOPPER, DType.BF16, 128, "portable").FAMILY == "portable"
    with pytest.raises(ValueError, match="sm_80 has no hopper backward kernel"):
        default_backward_config("sm_80", DType.BF16, 128, "hopper")


@pytest.mark.parametrize(
    ("arch", "d_head", "changes", "rule"),
    [
        (HOPPER, 128, {"B_c": 64}, r"must be \(64, 128\)"),
        (HOPPER, 64, {"stages": 0}, "stages must be from 1 to 4"),
        (HOPPER, 256, {"stages": 3}, "shared memory must fit"),
        (HOPPER, 192, {"k_stages": 3}, "k_stages must be 1 or 2"),
        ("sm_80", 64, {"stages": 3}, "stages must be 1 or 2"),
        ("sm_80", 64, {"n_warps": 2}, "n_warps must be 4 or 8"),
        ("sm_80", 64, {"B_r": 48}, "B_r must be 32, 64 or 128"),
        ("sm_80", 64, {"B_r": 32, "B_c": 32}, "16 x 16 square"),
        ("sm_80", 128, {"n_warps": 4}, "accumulators must fit"),
    ],
)
def test_a_broken_rule_is_named(arch, d_head, changes, rule):
    config = replace(default_backward_config(arch, DType.BF16, d_head), **changes)
    with pytest.raises(ValueError, match=rule):
        config.validate(arch)


def test_there_is_no_backward_pass_through_a_cache():
    with pytest.raises(ValueError, match="no KV cache"):
        default_backward_config(HOPPER, DType.BF16, 64).validate(HOPPER, Traits(kv_cache=True))
