"""The gradient accuracy rule, for every option and every awkward input."""

import pytest
import torch

import fa_kernels


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 1), (128, 256), (257, 129), (17, 400)], ids=str)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_lengths(fa, seq_q, seq_k, causal):
    fa.check_gradients(*fa.qkv(seq_q, seq_k, batch=2), causal=causal)


@pytest.mark.parametrize(
    ("d", "d_value"), [(8, 8), (72, 72), (128, 128), (192, 192), (192, 128), (200, 200), (256, 256)]
)
def test_head_sizes(fa, d, d_value):
    fa.check_gradients(*fa.qkv(150, 210, heads=(2, 1), d=d, d_value=d_value), causal=True)


@pytest.mark.parametrize("d", [64, 128, 256])
def test_fp16(fa, d):
    fa.check_gradients(*fa.qkv(150, 210, heads=(2, 1), d=d, dtype=torch.float16))


@pytest.mark.parametrize("heads", [(3, 3), (6, 2), (5, 1)], ids=str)
def test_grouped_heads(fa, heads):
    fa.check_gradients(*fa.qkv(140, batch=2, heads=heads), causal=True)


@pytest.mark.parametrize("window", [(0, 0), (40, 7), (130, 200), (50, -1), (-1, 20)], ids=str)
@pytest.mark.parametrize(("seq_q", "seq_k"), [(100, 420), (420, 200)], ids=str)
def test_windows(fa, window, seq_q, seq_k):
    fa.check_gradients(*fa.qkv(seq_q, seq_k, heads=(2, 1)), window_size=window)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_a_scale_that_is_not_positive(fa, scale):
    fa.check_gradients(*fa.qkv(150), softmax_scale=scale, causal=True)


@pytest.mark.parametrize("scale", [1e-15, 1e-30])
def test_a_tiny_scale(fa, scale):
    q, k, v = fa.qkv(150, 90)
    fa.check_gradients(q * scale**-0.5 / 8, k * scale**-0.5, v, causal=True, softmax_scale=scale)


def test_softcap(fa):
    fa.check_gradients(*fa.qkv(150), softmax_scale=0.5, softcap=3.0)


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
def test_alibi(fa, shape):
    slopes = torch.rand(shape, device=fa.device) / 8
    fa.check_gradients(*fa.qkv(150, 200, batch=2), alibi_slopes=slopes)


def test_sinks(fa):
    sinks = torch.tensor([-torch.inf, 0.5, 4.0, 9000.0], device=fa.device)
    fa.check_gradients(*fa.qkv(700, 150, batch=2), sinks=sinks, causal=True)


def test_a_gradient_through_the_log_sum_exp(fa):
    d_lse = fa.randn(2, 200, 4, dtype=torch.float32).mT
    fa.check_gradients(*fa.qkv(200, 150, batch=2), d_lse=d_lse, causal=True)


@pytest.mark.parametrize("d", [64, 128, 256])
def test_everything_at_once(fa, d):
    lengths_q, lengths_k = [150, 0, 3, 70], [200, 9, 0, 66]
    q, k, v = (x[0] for x in fa.qkv(sum(lengths_q), sum(lengths_k), d=d))
    fa.check_gradients(
        *(q, k, v, fa.offsets(lengths_q), fa.offsets(lengths_k)),
        d_lse=fa.randn(4, len(q), dtype=torch.float32),
        window_size=(90, 10),
        softcap=2.0,
        alibi_slopes=torch.rand(4, 4, device=fa.device) / 8,
        sinks=fa.randn(4, dtype=torch.float32),
    )


@pytest.mark.parametrize(("seq_q", "seq_k"), [(60, 300), (300, 60)], ids=str)
def test_the_top_left_mask_of_sdpa(fa_default, seq_q, seq_k):
    tensors = [x.requires_grad_() for x in fa_default.qkv(seq_q, seq_k)]
    out = fa_kernels.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in tensors), is_causal=True, enable_gqa=True
    ).transpose(1, 2)
    d_o = torch.randn_like(out)
    gradients = torch.autograd.grad(out, tensors, d_o)
    fa_default.compare_gradients(gradients, tensors, [d_o], causal=True, top_left=True)


def test_34_queries_and_one_key(fa):
    d_q, d_k, _ = fa.check_gradients(*fa.qkv(34, 1), causal=True)
    assert not d_q.any()
    assert not d_k.any()


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("length", [128, 200])
def test_133120_everywhere(fa, causal, length):
    qkv = [x.fill_(133120) for x in fa.qkv(length)]
    d_q, d_k, _ = fa.check_gradients(*qkv, causal=causal)
    assert not d_q.any()
    assert not d_k.any()


@pytest.mark.parametrize("spread", [16, 300, 1e4, 1e7])
def test_wide_logits(fa, spread):
    q, k, v = fa.qkv(200)
    fa.check_gradients(q * spread, k, v, causal=True)


def test_huge_rows_among_ordinary_ones(fa):
    q, k, v = fa.qkv(200)
    k[..., 0] = 64
    q[:, 5::37, :, 0] = 2048
    q[:, 6::37, :, 0] = -2048
    d_o = fa.randn(*q.shape)
    _, _, d_v = fa.check_gradients(q, k, v, d_o=d_o)
    # The first column adds a constant to a row's logits, which plain attention cannot survive.
    _, _, unshifted = fa.gradients((q.index_fill(-1, fa.int32([0]).long(), 0), k, v), [d_o])
    torch.testing.assert_close(d_v, unshifted, rtol=2**-6, atol=2**-6)


def test_very_negative_logits_beside_the_last_key(fa):
    q, k, v = fa.qkv(70)
    fa.check_gradients(q.abs() + 4, -k.abs() - 4, v)


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x * torch.nan], dim=-1)[..., : x.shape[-1]],
    "strided_columns": lambda x: x.mT.contiguous().mT,
    "offset_1": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "one_batch": lambda x: x[:1].expand_as(x),
    "one_row": lambda x: x[:, :1].expand_as(x),
    "one_head": lambda x: x[:, :, :1].expand_as(x),
    "one_number": lambda x: x[0, 0, 0, 0].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_change_nothing(fa, layout):
    *tensors, d_o = (layout(x) for x in (*fa.qkv(90, batch=2), fa.randn(2, 90, 4, 64)))
    gradients = fa.gradients(tensors, [d_o])
    expected = fa.gradients([x.contiguous() for x in tensors], [d_o.contiguous()])
    torch.testing.assert_close(gradients, expected)


def test_the_gradient_of_a_sum(fa):
    q, k, v = fa.qkv(90)
    fa.check_gradients(q, k, v, d_o=q.new_ones(()).expand_as(q))


@pytest.mark.parametrize(("batch", "seq_q", "seq_k"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_calls(fa, batch, seq_q, seq_k):
    q, k, v = fa.qkv(seq_q, seq_k, batch=batch)
    d_results = torch.ones_like(q), torch.ones(batch, 4, seq_q, device=fa.device)
    sinks = torch.zeros(4, device=fa.device)
    *d_qkv, d_sinks = fa.gradients((q, k, v), d_results, sinks=sinks, causal=True)
    assert [x.shape for x in d_qkv] == [q.shape, k.shape, v.shape]
    assert not any(x.any() for x in d_qkv)
    assert d_sinks.tolist() == [batch * seq_q] * 4  # with no keys, the sink is the log-sum-exp


@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
def test_ragged_batches(fa, deterministic):
    lengths_q, lengths_k = [0, 1, 129, 0, 64, 300, 15, 0], [0, 1, 260, 40, 0, 128, 17, 0]
    q, k, v = (x[0] for x in fa.qkv(sum(lengths_q), sum(lengths_k)))
    offsets = fa.offsets(lengths_q), fa.offsets(lengths_k)
    fa.check_gradients(q, k, v, *offsets, causal=True, deterministic=deterministic)


@pytest.mark.parametrize("lengths", [[70, 5], [0], []], ids=str)
def test_tokens_of_no_sequence_get_zeros_and_may_hold_nan(fa, lengths):
    q, k, v, d_o = (x[0] for x in (*fa.qkv(500), fa.randn(1, 500, 4, 64)))
    offsets = fa.offsets(lengths, start=150)
    unowned = torch.ones(500, dtype=torch.bool, device=fa.device)
    unowned[150 : 150 + sum(lengths)] = False
    *dirty, dirty_d_o = (x.masked_fill(unowned[:, None, None], torch.nan) for x in (q, k, v, d_o))
    gradients = fa.gradients((*dirty, offsets, offsets), [dirty_d_o], causal=True)
    assert not any(x[unowned].any() for x in gradients)
    if any(lengths):
        fa.compare_gradients(gradients, (q, k, v, offsets, offsets), [d_o], causal=True)


def test_nan_stays_in_its_own_sequence(fa):
    q, k, v, d_o = (x[0] for x in (*fa.qkv(100), fa.randn(1, 100, 4, 64)))
    offsets = fa.offsets([30, 40, 30])
    clean = fa.gradients((q, k, v, offsets, offsets), [d_o], causal=True)
    for x in (q, k, v, d_o):
        x[30:70] = torch.nan
    dirty = fa.gradients((q, k, v, offsets, offsets), [d_o], causal=True)
    for before, after in zip(clean, dirty, strict=True):
        assert after[30:70].isnan().all()
        assert torch.equal(before[:30], after[:30])
        assert torch.equal(before[70:], after[70:])
