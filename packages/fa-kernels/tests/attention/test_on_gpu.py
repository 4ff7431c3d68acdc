"""What only a GPU can show: giant sizes, streams, threads, graphs and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fa_kernels
from fa_kernels import reference

GIANT = pytest.mark.xdist_group("giant")


@GIANT
def test_tensors_past_2_to_the_31(fa_gpu):
    qkv = fa_gpu.randn(65_600, 256, 2, 64)
    assert qkv.numel() > 2**31
    out, lse = fa_gpu.dense(qkv, qkv, qkv)
    for part in (slice(0, 2), slice(32_767, 32_769), slice(-70, None)):
        fa_gpu.compare((out[part], lse[part]), reference.attention, *[qkv[part]] * 3)


@GIANT
def test_a_workspace_past_2_to_the_31(fa_gpu):
    q, k, v = fa_gpu.qkv(64, 200, batch=33, heads=(32, 8), d=128)
    assert q.numel() * 256 > 2**31
    fa_gpu.compare(fa_gpu.cached(q, k, v, num_splits=256), reference.attention, q, k, v)


@GIANT
def test_80000_sequences_of_16_tokens(fa_gpu):
    q, k, v = fa_gpu.qkv(16, batch=80_000, heads=(2, 1))
    out, _ = fa_gpu.check_dense(q, k, v, causal=True)
    offsets = fa_gpu.offsets([16] * 80_000)
    ragged, _ = fa_gpu.ragged(*(x.flatten(0, 1) for x in (q, k, v)), offsets, offsets, causal=True)
    assert reference.output_accuracy(ragged.view_as(out), q, k, v, causal=True).passed


@GIANT
def test_71280_heads(fa_gpu):
    fa_gpu.check_dense(*fa_gpu.qkv(5, 9, heads=(71_280, 35_640)))


@GIANT
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_length_16k(fa_gpu, causal):
    fa_gpu.check_dense(*fa_gpu.qkv(16_384, heads=(2, 1), d=128), causal=causal)


def test_a_side_stream_orders_the_launch(fa_gpu):
    q, k, v = fa_gpu.qkv(300)
    expected, _ = fa_gpu.dense(q, k, v)
    late_q = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late_q.copy_(q)
        out, _ = fa_gpu.dense(late_q, k, v)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_launches_that_overlap_draw_from_different_counters(fa_gpu):
    """Two graphs captured on one stream replay on two others, beside eager calls on all three."""
    q, k, v = fa_gpu.qkv(1024, batch=16)
    expected, _ = fa_gpu.dense(q, k, v, causal=True)
    streams, graphs, outs = [torch.cuda.Stream() for _ in range(3)], [], []
    for _ in range(2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=streams[0]):
            outs += [fa_gpu.dense(q, k, v, causal=True)[0] for _ in range(8)]
        graphs.append(graph)
    for stream, graph in zip(streams, [None, *graphs], strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # so that all three start together
            if graph:
                graph.replay()
            outs += [fa_gpu.dense(q, k, v, causal=True)[0] for _ in range(8)]
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outs)


def test_new_threads(fa_gpu):
    q, k, v = fa_gpu.qkv(300)
    expected, _ = fa_gpu.dense(q, k, v)
    with ThreadPoolExecutor(4) as pool:
        config = fa_gpu.config(q)
        outs = pool.map(lambda _: fa_kernels.flash_attn_func(q, k, v, config=config), range(16))
        assert all(torch.equal(out, expected) for out in outs)


def test_a_gpu_that_is_not_the_current_one(fa_gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    out, _ = fa_gpu.check_dense(*(x.to("cuda:1") for x in fa_gpu.qkv(300)))
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)


def test_a_graph_captured_at_length_1_replays_at_8192(fa_gpu):
    q, k, v = fa_gpu.qkv(1, 8192, batch=2, d=128)
    _, new_k, new_v = fa_gpu.qkv(1, batch=2, d=128)
    lengths = fa_gpu.int32([0, 0])
    fa_gpu.cached(q, k, v, new_k, new_v, cache_seqlens=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fa_gpu.cached(q, k, v, new_k, new_v, cache_seqlens=lengths)
    lengths.fill_(8191)
    graph.replay()
    assert torch.equal(k[:, -1:], new_k)
    fa_gpu.compare(result, reference.attention, q, k, v)


def test_a_ragged_graph_replays_with_other_offsets(fa_gpu):
    q, k, v = (x[0] for x in fa_gpu.qkv(9000))
    offsets = fa_gpu.offsets([4000, 1, 4999])
    fa_gpu.ragged(q, k, v, offsets, offsets, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fa_gpu.ragged(q, k, v, offsets, offsets, causal=True)
    for lengths in ([3000, 3000, 3000], [10, 2500, 700]):
        offsets.copy_(fa_gpu.offsets(lengths))
        graph.replay()
        fa_gpu.compare(result, reference.ragged_attention, q, k, v, offsets, offsets, causal=True)


def test_a_call_allocates_only_its_output(fa_gpu):
    q, k, v = fa_gpu.qkv(1024)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = fa_kernels.flash_attn_func(q, k, v, causal=True, config=fa_gpu.config(q))
    assert torch.cuda.max_memory_allocated() - before == out.nbytes
