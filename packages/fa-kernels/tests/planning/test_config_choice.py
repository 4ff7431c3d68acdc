"""Which config a call runs: the caller's, the environment's or a tuned one."""

from dataclasses import replace

import pytest
from recording import Recorder, decode, empty, kernels, planned

import fa_kernels
from fa_configs import DType
from fa_configs.defaults import default_backward_config, default_config
from fa_configs.tuning import TuningKey, write_tuning
from fa_kernels.tools import tuning_path


def test_a_backward_config_chooses_only_the_backward_kernel():
    config = default_backward_config("sm_80", DType.BF16, 64)
    q = empty(1, 9, 2, 64).requires_grad_()
    with planned() as launches:
        fa_kernels.flash_attn_func(q, q, q, config=config).backward(q)
        with pytest.raises(ValueError, match="must be a forward config"):
            fa_kernels.forward(config, q, q, q)
    assert [k.config for k in kernels(launches)] == [
        default_config("sm_90a", DType.BF16, 64),
        config,
    ]


def test_fa_portable_selects_the_portable_kernels(monkeypatch):
    monkeypatch.setenv("FA_PORTABLE", "1")
    q = empty(1, 9, 2, 64).requires_grad_()
    with planned() as launches:
        fa_kernels.scaled_dot_product_attention(q, q, q).backward(q)
    assert [kernel.config.FAMILY for kernel in kernels(launches)] == ["portable", "portable"]


def test_a_tuned_config_is_used_where_it_applies(tmp_path, monkeypatch):
    monkeypatch.setenv("FA_TUNING_DIR", str(tmp_path))
    tuned = replace(default_config("sm_90a", DType.BF16, 128), B_c=48)
    write_tuning(tuning_path(Recorder.name), {TuningKey.of(tuned, causal=False): tuned})
    q = empty(1, 9, 2, 128)
    with planned() as launches:
        fa_kernels.flash_attn_func(q, q, q)
        fa_kernels.flash_attn_func(q, q, q, causal=True)
        decode(1, 16)
    used = [kernel.config == tuned for kernel in kernels(launches)]
    assert used == [True, False, False]
