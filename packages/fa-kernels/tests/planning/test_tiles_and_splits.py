"""How a call's lengths choose its tiles, its splits and the launches around them."""

import math
from unittest import mock

import pytest
import torch
from recording import ARCHS, Recorder, decode, empty, kernels, planned, step, symbols

import fa_kernels
from fa_kernels.planning.splits import best_splits


@pytest.mark.parametrize(
    ("batch", "length", "splits"),
    [(1, 8192, 16), (1, 131072, 16), (4, 8192, 4), (16, 8192, 1), (128, 2048, 1), (1, 100, 1)],
)
def test_decoding_splits_only_to_fill_the_sms(batch, length, splits):
    with planned() as launches:
        decode(batch, length)
    assert launches[0].params.schedule.splits == splits
    assert len(launches) == (2 if splits > 1 else 1)
    assert kernels(launches)[0].traits.pack_gqa


@pytest.mark.parametrize(
    ("batch", "seq_q", "seq_k", "heads", "d", "tile_rows", "splits"),
    [
        (2, 256, 50000, (8, 8), 64, 256, 8),
        (1, 128, 32768, (32, 8), 128, 128, 4),
        (4, 1, 16384, (32, 8), 128, 64, 4),
        (64, 32, 2048, (32, 8), 128, 128, 1),
        (1, 512, 512, (32, 8), 128, None, 1),
        (1, 1024, 1024, (4, 2), 64, None, 1),
        (1, 8192, 8192, (8, 1), 128, None, 1),
        (64, 257, 257, (16, 16), 64, None, 1),
    ],
)
def test_a_dense_call_packs_heads_and_splits_keys_where_that_pays(
    batch, seq_q, seq_k, heads, d, tile_rows, splits
):
    q, kv = (
        empty(1, 1, h, d).expand(batch, n, -1, -1)
        for h, n in zip(heads, (seq_q, seq_k), strict=True)
    )
    with planned() as launches:
        fa_kernels.flash_attn_func(q, kv, kv)
    schedule, kernel = launches[0].params.schedule, kernels(launches)[0]
    assert (schedule.tile_rows if kernel.traits.pack_gqa else None) == tile_rows
    assert (schedule.splits, len(launches)) == (splits, 1 + (splits > 1))


@pytest.mark.parametrize(
    ("batch", "length", "d", "tile"),
    [(4096, 49, 32, 64), (4096, 16, 64, 16), (8, 16, 64, None), (4096, 197, 64, None)],
)
def test_many_short_sequences_get_small_tiles(batch, length, d, tile):
    q = empty(1, length, 3, d).expand(batch, -1, -1, -1)
    with planned() as launches:
        fa_kernels.flash_attn_func(q, q, q)
    config = kernels(launches)[0].config
    assert (config.B_r if config.FAMILY == "portable" else None) == tile


@pytest.mark.parametrize("queries", [1, 100])
def test_the_longest_keys_of_a_ragged_batch_count_and_not_only_their_mean(queries):
    q, kv = (empty(1, 8, 128).expand(rows, -1, -1) for rows in (200 * queries, 38_000))
    offsets = torch.zeros(201, dtype=torch.int32)
    for longest, is_split in [(190, False), (30_000, True)]:
        with planned() as launches:
            fa_kernels.flash_attn_varlen_func(q, kv, kv, offsets, offsets, queries, longest)
        assert kernels(launches)[0].traits.split_kv == is_split


@pytest.mark.parametrize(
    ("batch", "pages", "is_mixed"), [(4, 128, False), (4, 8000, True), (100, 128, True)]
)
def test_a_step_is_plain_only_if_decoding_can_be_no_great_part_of_it(batch, pages, is_mixed):
    with planned() as launches:
        step(8192, batch, pages, causal=True)
    assert kernels(launches)[0].traits.split_kv == is_mixed


@ARCHS
def test_the_workspace_is_bounded_by_the_gpu_and_not_by_the_cache(arch):
    def workspace_bytes(*shape, **options):
        with planned(arch), mock.patch.object(Recorder, "run") as run:
            step(*shape, **options)
        buffers = run.call_args.args[2].values()
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in buffers)

    assert workspace_bytes(64, 64, 10) == workspace_bytes(64, 64, 100_000)
    assert workspace_bytes(1000, 64, 10) == workspace_bytes(30_000, 64, 10) < 120e6
    with fa_kernels.batch_invariant():
        assert workspace_bytes(30_000, 64, 100_000) == 13 * 65 * 4


def test_the_host_splits_no_more_tiles_than_a_plan_has_room_for():
    for tiles in range(1, 3000, 7):
        count = best_splits(tiles, 10**5, 64, 132)
        assert count == 1 or tiles * count <= 6 * 132


@pytest.mark.parametrize(
    ("arch", "batch", "launches"), [("sm_90a", 4, 1), ("sm_90a", 5, 2), ("sm_80", 1, 2)]
)
def test_hopper_needs_no_launch_for_a_small_append(arch, batch, launches):
    cache, new = empty(batch, 64, 8, 128), empty(batch, 1, 8, 128)
    with planned(arch) as made:
        fa_kernels.flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=9)
    assert len(made) == launches


def test_a_planned_batch_appends_by_a_launch_of_its_own():
    cache, new, lengths = empty(2, 2048, 1, 64), empty(2, 1, 1, 64), torch.ones(2).int()
    with planned() as launches:
        fa_kernels.flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=lengths)
    assert {"fa_plan_batch_bf16", "fa_append_to_cache_bf16"} <= symbols(launches)
