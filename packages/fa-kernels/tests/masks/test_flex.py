"""flex_attention with BlockMasks and captured tensors, eagerly, compiled and in graphs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    or_masks,
)

import fa_kernels
from fa_configs import parse_kernel_name_into_config
from fa_kernels.planning import dispatch, programs

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
flex = fa_kernels.flex_attention


def causal(b, h, i, j):
    return i >= j


def expected(check, q, k, v, score_mod=None, shown=None):
    def modify(scores):
        if score_mod is not None:
            grid = torch.meshgrid(
                *(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij"
            )
            scores = score_mod(scores, *grid)
        return scores if shown is None else scores.masked_fill(~shown, -math.inf)

    return check.formula(q, k, v, modify)


def documents(ids):
    return and_masks(causal, lambda b, h, i, j: ids[b, i] == ids[b][j])


@pytest.mark.parametrize("d", [64, 128])
def test_documents_with_a_softcap(check, d):
    ids = torch.arange(400, device=check.device) // torch.tensor([[290], [70]], device=check.device)
    shape = (2, None, 400, 400, check.device)
    block_mask, shown = (
        create_block_mask(documents(ids), *shape),
        create_mask(documents(ids), *shape),
    )

    def softcap(score, b, h, i, j):
        return 3 * torch.tanh(score / 3)

    check(
        lambda *qkv: flex(*qkv, softcap, block_mask, enable_gqa=True),
        lambda *qkv: expected(check, *qkv, softcap, shown),
        *check.qkv(2, 2, 400, 400, d, kv_heads=1),
    )


@pytest.mark.parametrize(("block_size", "keys"), [(128, 4500), (48, 700)])
def test_a_mask_that_heads_share_is_packed(check, monkeypatch, block_size, keys):
    """The first case has more masked blocks than a tile has slots."""
    monkeypatch.setattr(programs, "MIN_PACKED_SCORES", 0)
    monkeypatch.setattr(programs, "MIN_PACKED_SHARERS", 2)

    def strided(b, h, i, j):
        return ((i + b - j) % 5 < 2) | (j // 128 == 1)

    shape, qkv = (2, None, 150, keys, check.device), check.qkv(2, 2, 150, keys)
    block_mask, shown = create_block_mask(strided, *shape, block_size), create_mask(strided, *shape)
    dispatch.forget_plans()
    check(
        lambda *qkv: flex(*qkv, block_mask=block_mask),
        lambda *qkv: expected(check, *qkv, shown=shown),
        *qkv,
        gradients=False,
    )
    (plan,) = (plan for plans in dispatch._plans.values() for plan in plans.values())
    assert "fa_pack_mask" in [launch.kernel.source.symbol for launch in plan.launches]


def scrambled(check, size, heads, seq_q, seq_k, with_full=True):
    """Lists in no order, with junk past their counts, that disagree with their mask_mod."""
    rows, cols = -(-seq_q // size[0]), -(-seq_k // size[1])
    states = torch.randint(3 if with_full else 2, (1, heads, rows, cols), generator=check.generator)
    lists = []
    for state in (1, 2)[: 1 + with_full]:
        order = ((states != state) + torch.rand(states.shape, generator=check.generator)).argsort()
        counts = (states == state).sum(-1)
        lists += [counts, order.masked_fill(torch.arange(cols) >= counts[..., None], -(10**6))]
    block_mask = BlockMask.from_kv_blocks(
        *(x.to(check.device, torch.int32) for x in lists),
        BLOCK_SIZE=size,
        mask_mod=causal,
        seq_lengths=(seq_q, seq_k),
        compute_q_blocks=False,
    )
    states = states.repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)[..., :seq_q, :seq_k]
    shown = (states == 2) | ((states == 1) & (torch.ones(seq_q, seq_k).tril() > 0))
    return block_mask, shown.to(check.device)


@pytest.mark.parametrize(
    ("size", "kv_heads", "with_full"),
    [((128, 128), 2, True), ((128, 128), 1, True), ((48, 200), 2, True), ((256, 128), 2, False)],
)
def test_lists_and_mask_mod_are_both_obeyed(check, size, kv_heads, with_full):
    block_mask, shown = scrambled(check, size, 2, 330, 600, with_full)
    check(
        lambda *qkv: flex(*qkv, block_mask=block_mask, enable_gqa=True),
        lambda *qkv: expected(check, *qkv, shown=shown),
        *check.qkv(2, 2, 330, 600, kv_heads=kv_heads),
    )


@pytest.mark.parametrize(("d", "global_keys"), [(128, 150), (64, 20)])
def test_a_window_with_global_keys_whose_blocks_go_first(check, d, global_keys):
    def sees(b, h, i, j):
        return (i >= j) & ((i - j < 50) | (j < global_keys))

    shape = (None, None, 1100, 1100, check.device)
    block_mask, shown = create_block_mask(sees, *shape), create_mask(sees, *shape)
    check(
        lambda *qkv: flex(*qkv, block_mask=block_mask),
        lambda *qkv: expected(check, *qkv, shown=shown),
        *check.qkv(2, 2, 1100, 1100, d),
    )


def test_deterministic_gradients_with_gaps_in_the_lists(check):
    block_mask, shown = scrambled(check, (128, 128), 2, 500, 700)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        check(
            lambda *qkv: flex(*qkv, block_mask=block_mask),
            lambda *qkv: expected(check, *qkv, shown=shown),
            *check.qkv(1, 2, 500, 700),
        )
        slopes = check.randn(2).requires_grad_()
        out = flex(*check.qkv(1, 2, 9, 9), lambda s, b, h, i, j: s + slopes[h])
        with pytest.raises(NotImplementedError, match="cannot be deterministic"):
            out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_config_whose_tiles_straddle_the_blocks(check):
    name = "(BF16, 64, 64, 48, 4): async+eager+swizzled+load_0_0_0_tiles"
    options = {"config": parse_kernel_name_into_config(name)}
    block_mask, shown = scrambled(check, (128, 128), 1, 200, 400)
    check(
        lambda *qkv: flex(*qkv, block_mask=block_mask, kernel_options=options),
        lambda *qkv: expected(check, *qkv, shown=shown),
        *check.qkv(1, 1, 200, 400),
        gradients=False,
    )


def relative(table, slopes):
    return lambda s, b, h, i, j: (
        s + table[h, (j - i).clamp(-8, 8) + 8] - table[0, -1] * slopes[h] * (i > j)
    )


def tempered(table, slopes):
    return lambda s, b, h, i, j: (
        torch.tanh(s * slopes[h]) * table[h, i % 17] + (i + 1 - j).abs().log1p()
    )


def bucketed(table, slopes):
    """T5's. It is too long to unroll, and flat far from the diagonal."""

    @torch.no_grad()
    def bucket(i, j):
        distance = (j - i).abs()
        far = (4 + (torch.log(distance / 4) / math.log(5.1) * 4).long()).clamp(max=7)
        return (j > i) * 8 + torch.where(distance < 4, distance, far)

    return lambda s, b, h, i, j: s + slopes[h] * table[h, bucket(i, j)]


@pytest.mark.parametrize(
    ("make", "d"), [(relative, 64), (tempered, 64), (bucketed, 128), (tempered, 192)]
)
def test_captured_tensors_get_gradients(check, make, d):
    check(
        lambda q, k, v, *learnt: flex(q, k, v, make(*learnt)),
        lambda q, k, v, *learnt: expected(check, q, k, v, make(*learnt)),
        *check.qkv(2, 2, 140, 170, d),
        check.randn(2, 17),
        check.randn(2),
    )


@pytest.mark.parametrize("target", ["sm_90a", GPU], indirect=True)
def test_the_rarer_operations_and_their_derivatives(check):
    def make(table):
        def score_mod(s, b, h, i, j):
            x, y = s.tanh() * 0.9, table[..., j % 5]
            activations = F.leaky_relu(s, 0.2) + F.elu(s) - F.softsign(s) - F.mish(s)
            angles = x.asin() * y + x.acos() + x.sinh() - x.cosh() + F.hardtanh(y * s.detach())
            pairs = torch.logaddexp(s, y) + torch.hypot(x, y) + torch.lerp(x, y, 0.3)
            lowest = torch.maximum(x, (i - 20).to(s.dtype).log()).nan_to_num(nan=-2.0) * s
            return (activations + angles - pairs + torch.addcmul(lowest, x, y.frac())) / 2

        return score_mod

    check(
        lambda q, k, v, table: flex(q, k, v, make(table)),
        lambda q, k, v, table: expected(check, q, k, v, make(table)),
        *check.qkv(1, 1, 60, 70),
        check.randn(5),
    )


def test_a_score_that_is_nan_where_hidden_does_no_harm(check):
    block_mask = create_block_mask(causal, None, None, 150, 150, check.device)
    shown = create_mask(causal, None, None, 150, 150, check.device)
    check(
        lambda *qkv: flex(
            *qkv,
            lambda s, b, h, i, j: s / torch.sqrt(1.0 + i - j) * (150 - i).sqrt() / 9,
            block_mask,
        ),
        lambda *qkv: expected(
            check,
            *qkv,
            lambda s, b, h, i, j: s / (1.0 + i - j).clamp(min=1).sqrt() * (150 - i).sqrt() / 9,
            shown,
        ),
        *check.qkv(1, 1, 150, 150),
    )


@pytest.mark.parametrize("target", ["sm_90a", GPU], indirect=True)
def test_an_index_out_of_range_stays_inside_its_tensor(check):
    table = check.randn(40)[10:20]
    check(
        lambda *qkv: flex(*qkv, lambda s, b, h, i, j: s + table[(j - i) * 3]),
        lambda *qkv: expected(
            check, *qkv, lambda s, b, h, i, j: s + table[((j - i) * 3).where((j - i).abs() < 4, 9)]
        ),
        *check.qkv(1, 1, 50, 50),
        gradients=False,
    )


@pytest.mark.parametrize("target", ["sm_90a", GPU], indirect=True)
def test_changes_are_seen_and_a_new_tensor_is_not_compiled_again(check):
    class State:
        factor, bias = 1, check.randn(60)

    def score_mod(s, b, h, i, j):
        return s + (State.bias * 2)[j] * State.factor

    qkv, sources = check.qkv(1, 1, 30, 50), []
    for change in (
        lambda: 0,
        State.bias.neg_,
        lambda: setattr(State, "bias", check.randn(90)),
        lambda: setattr(State, "factor", 2),
    ):
        change()
        dispatch.forget_plans()
        check(
            lambda *x: flex(*x, score_mod),
            lambda *x: expected(check, *x, score_mod),
            *qkv,
            gradients=False,
        )
        (plan,) = (plan for plans in dispatch._plans.values() for plan in plans.values())
        sources.append(plan.launches[-1].kernel.source)
    assert sources[0] == sources[1] == sources[2] != sources[3]


def test_the_log_sum_exp_and_keys_that_the_batch_shares(check):
    q, (_, k, v) = check.randn(2, 2, 40, 64), check.qkv(1, 2, 40, 40)
    block_mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 40, 40, check.device)
    out, aux = flex(q, k, v, block_mask=block_mask, scale=0.2, return_aux=AuxRequest(lse=True))
    hidden = torch.ones(40, 40, device=check.device).triu() > 0
    lse = (q.float() @ k.float().mT * 0.2).masked_fill(hidden, -math.inf).logsumexp(-1)
    torch.testing.assert_close(aux.lse, lse, atol=1e-3, rtol=1e-3)
    assert aux.max_scores is None
    assert not out[:, :, 0].any()


@pytest.mark.parametrize("target", ["sm_90a", GPU], indirect=True)
def test_in_a_compiled_function(check):
    ids = torch.arange(400, device=check.device)[None] // 90
    block_mask = create_block_mask(or_masks(documents(ids)), 1, None, 400, 400, check.device)
    padding = (torch.arange(400, device=check.device) < 300)[None]

    def layer(q, k, v, table, cap):
        bias = table * 2

        def score_mod(s, b, h, i, j):
            return torch.where(i == j, cap, s + bias[h, (j - i).clamp(-8, 8) + 8].to(s.dtype))

        out = flex(q, k, v, score_mod, block_mask)
        return fa_kernels.scaled_dot_product_attention(out, k, v, padding)

    inputs = [x.requires_grad_() for x in (*check.qkv(1, 2, 400, 400), check.randn(2, 17))]
    compiled = torch.compile(
        layer, fullgraph=True, backend="inductor" if check.device == "cuda" else "aot_eager"
    )
    for cap in (1.5, 2.5):
        outs = [function(*inputs, cap) for function in (compiled, layer)]
        assert torch.equal(*outs)
    gradients = [torch.autograd.grad(out.square().sum(), inputs) for out in outs]
    torch.testing.assert_close(*gradients, atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
def test_a_graph_sees_what_its_tensors_hold_at_each_replay():
    q, k, v = torch.randn(3, 1, 2, 512, 64, dtype=torch.bfloat16, device="cuda")
    ids = torch.arange(512, device="cuda")[None] // 100
    block_mask = create_block_mask(documents(ids), 1, None, 512, 512)
    flex(q, k, v, block_mask=block_mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flex(q, k, v, block_mask=block_mask)
    ids.zero_()
    other = create_block_mask(documents(ids), 1, None, 512, 512)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        getattr(block_mask, name).copy_(getattr(other, name))
    graph.replay()
    assert torch.equal(out, flex(q, k, v, block_mask=other))


TABLE = torch.ones(4, 4)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, NotImplementedError, "Python's if"),
        (lambda s, b, h, i, j: torch.lgamma(s), NotImplementedError, "compile lgamma"),
        (lambda s, b, h, i, j: s + TABLE[i].sum(), NotImplementedError, "compile sum"),
        (lambda s, b, h, i, j: s + TABLE[i], NotImplementedError, "a vector"),
        (lambda s, b, h, i, j: s + TABLE[:, j], NotImplementedError, "of type slice"),
        (lambda s, b, h, i, j: s + TABLE[i, j / 2], NotImplementedError, "not an integer"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], IndexError, "3 indices"),
        (lambda s, b, h, i, j: s + math.log(i), NotImplementedError, "a Python number"),
        (lambda s, b, h, i, j: s & 1, NotImplementedError, "bitwise_and"),
        (lambda s, b, h, i, j: s + TABLE[:0, 0][i], IndexError, "empty tensor"),
        (lambda s, b, h, i, j: s + TABLE.to("meta")[i, j], ValueError, "is on meta"),
        (lambda s, b, h, i, j: sum(TABLE[n % 4][i] for n in range(9)), ValueError, "8 tensors"),
        (lambda s, b, h, i, j: StraightThrough.apply(s), NotImplementedError, "autograd.Function"),
        (lambda s, b, h, i, j: s + torch.as_tensor(i), NotImplementedError, "as_tensor"),
        (lambda s, b, h, i, j: None, TypeError, "must return a number"),
    ],
)
def test_what_cannot_be_compiled_is_refused_by_name(score_mod, error, message):
    q = torch.ones(1, 1, 4, 64, dtype=torch.bfloat16)
    with fa_kernels.emulate(), pytest.raises(error, match=message):
        flex(q, q, q, score_mod)


def test_bad_arguments_are_refused():
    q = torch.ones(2, 2, 4, 64, dtype=torch.bfloat16)
    for options, error, message in [
        (
            {"block_mask": create_block_mask(causal, 1, 1, 4, 8, "cpu")},
            ValueError,
            "4 queries and 8 keys",
        ),
        (
            {"block_mask": create_block_mask(causal, 3, 1, 4, 4, "cpu")},
            ValueError,
            r"shape \(2 or 1",
        ),
        ({"block_mask": TABLE}, TypeError, "must be a BlockMask"),
        ({"return_aux": AuxRequest(max_scores=True)}, NotImplementedError, "max_scores"),
        ({"return_aux": AuxRequest(), "return_lse": True}, ValueError, "not both"),
    ]:
        with fa_kernels.emulate(), pytest.raises(error, match=message):
            flex(q, q, q, **options)
