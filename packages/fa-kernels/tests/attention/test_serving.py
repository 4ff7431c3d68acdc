"""What servers pass: used lengths, `out`, ragged queries on a cache, and pages of any size."""

import random
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fa_kernels
from fa_kernels import reference
from fa_kernels.emulator.backend import EmulatorBackend

HEADS = (4, 2)


class Step:
    """A batch of (queries, keys), with its keys both packed end to end and in pages."""

    def __init__(self, fa, sequences, page_size=16, heads=HEADS, d=64, spare_rows=0):
        self.fa = fa
        self.seq_q, self.seq_k = zip(*sequences, strict=True)
        self.q = fa.randn(sum(self.seq_q) + spare_rows, heads[0], d)
        self.keys, self.values = ([fa.randn(n, heads[1], d) for n in self.seq_k] for _ in "kv")
        self.cu_q, self.lengths = fa.offsets(self.seq_q), fa.int32(self.seq_k)
        self.k, self.v, self.table = fa.paged((self.keys, self.values), page_size)

    def by_varlen(self, **options):
        return self.fa.ragged(
            *(self.q, self.k, self.v, self.cu_q, None),
            seqused_k=self.lengths,
            block_table=self.table,
            **options,
        )

    def by_kvcache(self, **options):
        options = {"cache_seqlens": self.lengths, "block_table": self.table} | options
        return self.fa.cached(self.q, self.k, self.v, cu_seqlens_q=self.cu_q, **options)

    def check(self, result, **options):
        keys, values, cu_k = (
            torch.cat(self.keys),
            torch.cat(self.values),
            self.fa.offsets(self.seq_k),
        )
        self.fa.compare(
            result, reference.ragged_attention, self.q, keys, values, self.cu_q, cu_k, **options
        )


DECODING = [(1, 70), (0, 0), (1, 2900), (3, 130), (1, 0), (0, 40), (2, 1), (0, 0)]
MIXED = [(1, 300), (90, 1700), (0, 0), (1, 2100), (40, 40), (4, 65)]


@pytest.mark.parametrize(
    ("sequences", "page_size"),
    [(DECODING, 16), (DECODING, 1), (MIXED, 16), (MIXED, 5)],
    ids=["decoding-16", "decoding-1", "mixed-16", "mixed-5"],
)
def test_a_step_through_both_functions(fa, sequences, page_size):
    step = Step(fa, sequences, page_size, spare_rows=3)
    options = {"causal": True, "max_seqlen_q": max(step.seq_q)}
    result = step.by_varlen(**options)
    step.check(result, causal=True)
    assert all(map(torch.equal, result, step.by_kvcache(**options)))


@pytest.mark.parametrize("hint", [None, 1, 10**6])
def test_a_wrong_hint_changes_only_the_arrangement(fa, hint):
    step = Step(fa, MIXED)
    step.check(step.by_varlen(causal=True, max_seqlen_q=hint), causal=True)


@pytest.mark.parametrize("num_splits", [1, 2, 256])
def test_num_splits_bounds_the_splits(fa, num_splits):
    step = Step(fa, DECODING)
    step.check(step.by_varlen(causal=True, num_splits=num_splits, max_seqlen_q=3), causal=True)


def test_more_sequences_than_the_planner_has_threads(fa):
    step = Step(fa, [(i % 3, i % 7) for i in range(255)] + [(1, 9000)], heads=(2, 1))
    step.check(step.by_varlen(causal=True, max_seqlen_q=2), causal=True)


@pytest.mark.parametrize("garbage", [-(2**31), 2**31 - 1])
def test_a_slot_with_no_query_may_hold_any_length_and_pages(fa, garbage):
    step = Step(fa, [(0, 0), (1, 1500), (0, 300), (1, 1400)])
    step.lengths[0] = step.table[0] = step.table[2] = garbage
    step.check(step.by_varlen(causal=True, max_seqlen_q=1), causal=True)


def planned_splits(lengths):
    """For each of some decoding sequences with 8 KV heads, on the 132 SMs of an H100."""
    batch, int32 = len(lengths), {"dtype": torch.int32}
    q, cache = torch.empty(batch, 1, 8, 64).half(), torch.empty(1, 16, 8, 64).half()
    table, plans = torch.zeros(batch, max(lengths) // 16 + 1, **int32), []

    def plan_only(backend, launch, arguments, run_one=EmulatorBackend.run_one):
        if "plan_batch" in launch.kernel.source.symbol:
            run_one(backend, launch, arguments)
            plans.append(arguments["plan"].flatten())

    with (
        fa_kernels.emulate("sm_90a", sm_count=132),
        mock.patch.object(EmulatorBackend, "run_one", plan_only),
    ):
        fa_kernels.flash_attn_with_kvcache(
            q, cache, cache, cache_seqlens=torch.tensor(lengths, **int32), block_table=table
        )
    decode_tickets = plans[0][batch + 1 : 2 * (batch + 1)]
    return (decode_tickets.diff() // 8).tolist()


@pytest.mark.parametrize(("batch", "splits"), [(2, 8), (4, 4), (9, 1), (32, 1), (64, 1)])
def test_an_even_batch_is_split_only_to_fill_one_wave(batch, splits):
    assert planned_splits(batch * [8192]) == batch * [splits]


def test_one_long_sequence_gets_no_more_than_a_wave_of_items():
    assert planned_splits([200_000] + 20 * [1000])[0] == 132 // 8


@pytest.mark.parametrize("seed", range(8))
def test_an_uneven_batch_has_no_item_that_would_end_it_late(seed):
    rng = random.Random(seed)
    lengths = [round(2 ** rng.uniform(9, 16)) for _ in range(rng.choice([17, 40, 200]))]
    splits = planned_splits(lengths)
    assert max(splits) * 8 <= 132
    for b, count in enumerate(splits):
        own = 8 * (lengths[b] + 64) / 132
        rest = 8 * sum(length + 64 for length in lengths[b:]) / 132
        shortest = max(8 * sum(length + 64 for length in lengths) / 132 / 32, 256)
        assert lengths[b] / (count + 1) <= max(0.75 * rest, shortest, own)  # rounded down


@pytest.mark.parametrize("page_size", [16, 1])
def test_a_window_with_every_score_option_reads_no_freed_page(fa, page_size):
    step = Step(fa, [(1, 2500), (70, 1500), (2, 30)], page_size)
    options = {"causal": True, "window_size": (1200, 0), "softcap": 20.0}
    options |= {"sinks": fa.randn(4).float(), "alibi_slopes": fa.randn(3, 4).float().abs() / 50}
    for b, (seq_q, seq_k) in enumerate(zip(step.seq_q, step.seq_k, strict=True)):
        step.table[b, : max(seq_k - seq_q - 1200, 0) // page_size] = 10**6
    step.check(step.by_varlen(**options), **options)


@pytest.mark.parametrize("page_size", [16, 3])
def test_pages_with_left_padding(fa, page_size):
    step, padding = Step(fa, [(1, 200), (1, 90), (1, 7)], page_size), [37, 0, 7]
    for rows in (step.keys, step.values):
        for b, count in enumerate(padding):
            rows[b] = rows[b][count:]
    step.table[0, : 37 // page_size] = 10**6
    tables = {"cache_seqlens": step.lengths, "cache_leftpad": fa.int32(padding)}
    q = step.q[:, None]
    result = fa.cached(q, step.k, step.v, block_table=step.table, causal=True, **tables)
    fa.compare_to_sequences(result, q, step.keys, step.values, causal=True)


@pytest.mark.parametrize(
    "order", [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]
)
def test_k_and_v_are_halves_of_one_tensor_in_any_order(fa_default, order, monkeypatch):
    step = Step(fa_default, [(1, 100), (2, 33)])
    both = torch.cat([step.k, step.v], -1).permute(*order, 3).contiguous()
    step.k, step.v = both.permute(*map(order.index, range(3)), 3).chunk(2, -1)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "clone", None)  # which is how a tensor would be copied
        result = step.by_varlen(causal=True)
    step.check(result, causal=True)


def test_a_cache_without_pages_needs_no_offsets(fa):
    step = Step(fa, [(1, 100), (5, 33), (0, 0)])
    k, v = (
        torch.nn.utils.rnn.pad_sequence(rows, True, torch.nan) for rows in (step.keys, step.values)
    )
    k.requires_grad_()
    result = fa.ragged(step.q, k, v, step.cu_q, None, seqused_k=step.lengths, causal=True)
    step.check([x.detach() for x in result], causal=True)
    with pytest.raises(NotImplementedError, match="cache"):
        result[0].sum().backward()


@pytest.mark.parametrize("cache_seqlens", [20, [20, 3, 0, 40]])
def test_ragged_queries_append_and_rotate_as_each_sequence_would_alone(fa, cache_seqlens):
    seq_q, filled = [3, 0, 1, 6], cache_seqlens if isinstance(cache_seqlens, list) else [20] * 4
    q, k, v = (x[0] for x in fa.qkv(12))  # two rows belong to no sequence
    caches = fa.qkv(1, 48, batch=4)[1:]
    alone = [cache.clone() for cache in caches]
    angles = torch.rand(48, 16, device=fa.device) * 6
    options = {"rotary_cos": angles.cos().to(q), "rotary_sin": angles.sin().to(q), "causal": True}
    cu_q, lengths = fa.offsets(seq_q), 20 if cache_seqlens == 20 else fa.int32(filled)
    out, _ = fa.cached(q, *caches, k, v, cache_seqlens=lengths, cu_seqlens_q=cu_q, **options)
    for b in range(4):
        rows, own = slice(cu_q[b], cu_q[b + 1]), [cache[b : b + 1] for cache in alone]
        new = k[None, rows], v[None, rows]
        expected, _ = fa.cached(q[None, rows], *own, *new, cache_seqlens=filled[b], **options)
        torch.testing.assert_close(out[rows], expected[0], atol=1e-2, rtol=1e-2)
    assert all(map(torch.equal, caches, alone))
    assert not out[10:].any()


def test_only_the_used_rows_count_in_both_passes(fa):
    rooms, used_q, used_k = [90, 40, 70, 30], [70, 0, 70, 5], [90, 10, 33, 0]
    offsets, tensors = fa.offsets(rooms), [x[0] for x in fa.qkv(sum(rooms))]
    is_used = [
        torch.cat([torch.arange(room) < n for room, n in zip(rooms, used, strict=True)]).to(
            fa.device
        )
        for used in (used_q, used_k, used_k)
    ]
    for tensor, rows in zip(tensors, is_used, strict=True):
        tensor[~rows] = torch.nan
    packed = [x[rows] for x, rows in zip(tensors, is_used, strict=True)]
    packed += [fa.offsets(used_q), fa.offsets(used_k)]
    options = {"seqused_q": fa.int32(used_q), "seqused_k": fa.int32(used_k), "causal": True}

    out, lse = fa.ragged(*tensors, offsets, offsets, **options)
    found = out[is_used[0]], lse[:, is_used[0]]
    fa.compare(found, reference.ragged_attention, *packed, causal=True)
    assert not out[~is_used[0]].any()
    assert lse[:, ~is_used[0]].isneginf().all()

    d_o = fa.randn(*out.shape)
    gradients = fa.gradients((*tensors, offsets, offsets), (d_o,), **options)
    found = [x[rows] for x, rows in zip(gradients, is_used, strict=True)]
    fa.compare_gradients(found, packed, (d_o[is_used[0]],), causal=True)
    assert not any(x[~rows].any() for x, rows in zip(gradients, is_used, strict=True))


@pytest.mark.parametrize("compiled", [False, True])
def test_out_is_written_in_place_and_returned(fa_default, compiled):
    step = Step(fa_default, DECODING)
    wide = fa_default.randn(len(step.q), 6, 64)
    out, rest = wide[:, :4], wide[:, 4:].clone()

    def attend(out):
        return fa_kernels.flash_attn_varlen_func(
            *(step.q, step.k, step.v, step.cu_q, None, 3, None),
            causal=True,
            block_table=step.table,
            seqused_k=step.lengths,
            out=out,
        )

    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    assert function(out).data_ptr() == out.data_ptr()
    assert torch.equal(out, attend(None))
    assert torch.equal(wide[:, 4:], rest)
    with pytest.raises(ValueError, match="out must have the shape"):
        attend(wide)


def test_gradients_pass_through_out(fa_default):
    q, k, v = (x[0].requires_grad_() for x in fa_default.qkv(20))
    call = (q, k, v, *[fa_default.offsets([20])] * 2, 20, 20)
    out = torch.empty_like(q)
    fa_kernels.flash_attn_varlen_func(*call, out=out)
    (expected,) = torch.autograd.grad(fa_kernels.flash_attn_varlen_func(*call).sum(), v)
    assert torch.equal(torch.autograd.grad(out.sum(), v)[0], expected)


def test_flops_count_the_used_rows(fa_default):
    step = Step(fa_default, [(1, 100), (5, 33)])
    for attend in (step.by_varlen, step.by_kvcache):
        with FlopCounterMode(display=False) as counter:
            attend(causal=True)
        assert counter.get_total_flops() == 4 * 4 * 64 * (100 + 5 * 33)


@pytest.mark.parametrize(
    ("table", "entries", "message"),
    [
        ("seqused_q", [1, 6], r"seqused_q\[1\] is 6, outside 0 to 5"),
        ("lengths", [113, 33], r"seqused_k\[0\] is 113, outside 0 to 112"),
        ("lengths", [100, -1], r"seqused_k\[1\] is -1"),
    ],
)
def test_fa_check_reads_the_used_lengths(fa_default, monkeypatch, table, entries, message):
    monkeypatch.setenv("FA_CHECK", "1")
    step = Step(fa_default, [(1, 100), (5, 33)])
    step.by_varlen(causal=True)
    step.by_kvcache(causal=True)
    setattr(step, table, fa_default.int32(entries))
    with pytest.raises(ValueError, match=message):
        step.by_varlen(causal=True, seqused_q=getattr(step, "seqused_q", None))


def test_the_keys_need_some_lengths(fa_default):
    q, k, v = (x[0] for x in fa_default.qkv(4))
    with pytest.raises(TypeError, match="unless seqused_k"):
        fa_default.ragged(q, k, v, fa_default.offsets([4]), None)


@pytest.mark.parametrize(("seq_q", "seq_k", "causal"), [(1, 1500, False), (50, 4000, True)])
def test_few_queries_of_a_dense_call_are_split_and_have_gradients(fa, seq_q, seq_k, causal):
    q, k, v = fa.qkv(seq_q, seq_k, heads=(2, 1))
    fa.check_dense(q, k, v, causal=causal)
    fa.check_gradients(q, k, v, causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [16, 1])
@pytest.mark.parametrize("d", [64, 128, 256])
def test_one_graph_serves_any_mix(fa_gpu, page_size, d):
    mixes = [
        [(1, 3000)] * 40,
        [(1, 20000)] + [(1, 100)] * 20,
        [(200, 5000), (4, 9000), (1, 17), (95, 95)],
        [(300, 300)],
        [(2, 8000)] * 3,
    ]
    steps = [
        Step(
            fa_gpu,
            mix + [(0, 0)] * (40 - len(mix)),
            page_size,
            (8, 2),
            d,
            300 - sum(n for n, _ in mix),
        )
        for mix in mixes
    ]
    live = Step(fa_gpu, [(7, 20000)] * 40, page_size, (8, 2), d, spare_rows=20)
    live.by_varlen(causal=True, max_seqlen_q=300)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = live.by_varlen(causal=True, max_seqlen_q=300)
    for step in steps:
        for name in ("q", "k", "v", "cu_q", "lengths", "table"):
            given = getattr(step, name)
            getattr(live, name)[tuple(map(slice, given.shape))] = given
        graph.replay()
        step.check(result, causal=True)
