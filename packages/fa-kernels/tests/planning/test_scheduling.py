"""When a launch gets a dynamic tile scheduler, and when clusters."""

import pytest
from recording import empty, kernels, planned

import fa_kernels


@pytest.mark.parametrize(
    ("batch", "length", "causal", "is_dynamic"),
    [
        (1, 512, True, False),
        (16, 512, True, True),
        (16, 512, False, False),
        (16, 2048, False, True),
    ],
)
def test_the_scheduler_is_dynamic_only_where_a_static_one_would_be_uneven(
    batch, length, causal, is_dynamic
):
    q = empty(batch, length, 16, 128)
    with planned() as launches:
        fa_kernels.flash_attn_func(q, q, q, causal=causal)
    assert [launch.uses_counter for launch in launches] == [is_dynamic]


@pytest.mark.parametrize(
    ("length", "kv_heads", "options", "cluster_size"),
    [
        (4096, 16, {}, 2),
        (2048, 16, {}, 1),  # one of 11 tiles would have no partner
        (2048, 4, {}, 2),
        (4096, 16, {"causal": True}, 1),
        (4096, 4, {"causal": True}, 2),
        (512, 4, {}, 1),
        (4096, 4, {"window_size": (100, 0)}, 1),
    ],
)
def test_clusters_need_many_keys_in_common(length, kv_heads, options, cluster_size):
    q, kv = (empty(1, 1, heads, 128).expand(8, length, -1, -1) for heads in (16, kv_heads))
    with planned() as launches:
        fa_kernels.flash_attn_func(q, kv, kv, **options)
    assert [launch.cluster_size for launch in launches] == [cluster_size]
    assert launches[0].params.schedule.tickets % cluster_size == 0


def test_a_gpu_that_is_not_full_gets_no_clusters():
    q = empty(1, 2048, 8, 128)
    with planned() as launches:
        fa_kernels.flash_attn_func(q, q[:, :, :2], q[:, :, :2])
    assert [launch.cluster_size for launch in launches] == [1]


def test_the_default_leaves_out_multicast_where_no_length_would_use_it():
    q = empty(1, 9, 4, 128)
    with planned() as launches:
        for kv, causal in [(q, False), (q, True), (q[:, :, :2], True)]:
            fa_kernels.flash_attn_func(q, kv, kv, causal=causal)
    configs = [kernel.config for kernel in kernels(launches)]
    assert [config.multicast for config in configs] == [True, False, True]
