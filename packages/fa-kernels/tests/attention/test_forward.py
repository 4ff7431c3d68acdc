"""forward and forward_timed."""

import pytest
import torch

import fa_kernels
from fa_configs import DType
from fa_configs.defaults import default_config


@pytest.fixture
def config(fa):
    return fa.config(fa.randn(64)) or default_config(fa.arch, DType.BF16, 64)


@pytest.mark.parametrize("margin", [8, 1], ids=["aligned", "misaligned"])
def test_the_output_goes_into_o_and_not_around_it(fa, config, margin):
    q, k, v = fa.qkv(150)
    memory = fa.randn(1, 160, 5, 64 + 2 * margin).fill_(torch.nan)
    o = memory[:, 3:153, :4, margin:-margin]
    assert fa_kernels.forward(config, q, k, v, o) is o
    assert torch.equal(o, fa.check_dense(q, k, v, config=config)[0])
    assert (~memory.isnan()).sum() == o.numel()


def test_only_a_gpu_gives_a_time(fa, config):
    q, k, v = fa.qkv(150)
    out, milliseconds = fa_kernels.forward_timed(config, q, k, v)
    assert torch.equal(out, fa_kernels.forward(config, q, k, v))
    assert milliseconds is None if fa.device == "cpu" else milliseconds > 0
