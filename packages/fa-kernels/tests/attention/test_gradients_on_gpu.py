"""What only a GPU can show of the backward pass: giant sizes, memory, streams and training."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fa_kernels

GIANT = pytest.mark.xdist_group("giant")


@GIANT
def test_tensors_and_workspaces_past_2_to_the_31(fa_gpu):
    x = fa_gpu.randn(65_600, 256, 2, 64)
    assert x.numel() > 2**31
    gradients = fa_gpu.gradients((x, x, x), [x], softmax_scale=0.02)
    for part in (slice(0, 2), slice(32_767, 32_769), slice(-70, None)):
        some = [gradient[part] for gradient in gradients]
        fa_gpu.compare_gradients(some, [x[part]] * 3, [x[part]], softmax_scale=0.02)


@GIANT
def test_80000_sequences_of_16_tokens(fa_gpu):
    tensors = fa_gpu.qkv(16, batch=80_000, heads=(2, 1))
    d_o = torch.randn_like(tensors[0])
    fa_gpu.check_gradients(*tensors, d_o=d_o, causal=True)
    offsets = fa_gpu.offsets([16] * 80_000)
    flat = [x.flatten(0, 1) for x in tensors]
    gradients = fa_gpu.gradients((*flat, offsets, offsets), [d_o.flatten(0, 1)], causal=True)
    dense = [gradient.unflatten(0, (-1, 16)) for gradient in gradients]
    fa_gpu.compare_gradients(dense, tensors, [d_o], causal=True)


@GIANT
def test_71280_heads(fa_gpu):
    fa_gpu.check_gradients(*fa_gpu.qkv(5, 9, heads=(71_280, 35_640)))


@GIANT
@pytest.mark.parametrize("d", [64, 128, 192, 256])
def test_many_key_blocks_for_each_sm(fa_gpu, d):
    fa_gpu.check_gradients(*fa_gpu.qkv(1500, batch=3, heads=(16, 16), d=d), causal=True)


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_deterministic_gradients_are_bit_identical(fa_gpu, d, causal):
    tensors = fa_gpu.qkv(3000, batch=3, heads=(8, 4), d=d)
    options = {"causal": causal, "sinks": fa_gpu.randn(8).float(), "deterministic": True}
    first, *others = (fa_gpu.gradients(tensors, tensors[:1], **options) for _ in range(5))
    for other in others:
        assert all(map(torch.equal, first, other))


@GIANT
def test_memory_is_linear_in_the_length(fa_gpu):
    def peak_over_q(length):
        q, k, v = (x.requires_grad_() for x in fa_gpu.qkv(length, heads=(2, 2), d=128))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = fa_kernels.flash_attn_func(q, k, v, causal=True, config=fa_gpu.config(q))
        gradients = torch.autograd.grad(out, (q, k, v), q)
        peak = torch.cuda.max_memory_allocated() - before
        assert all(gradient.isfinite().all() for gradient in gradients)
        return peak / q.nbytes

    # The output, three gradients and dQ's sums in fp32 make six; the row statistics are the rest.
    assert peak_over_q(16_384) < 6.3
    assert peak_over_q(163_840) < 6.3


def test_a_side_stream_in_a_new_thread(fa_gpu):
    tensors = fa_gpu.qkv(300)
    d_o = torch.randn_like(tensors[0])
    late_d_o = torch.zeros_like(d_o)
    expected = fa_gpu.gradients(tensors, [d_o], deterministic=True)
    torch.cuda.synchronize()

    def on_a_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            return fa_gpu.gradients(tensors, [late_d_o.copy_(d_o)], deterministic=True)

    with ThreadPoolExecutor(1) as pool:
        gradients = pool.submit(on_a_side_stream).result()
    torch.cuda.synchronize()
    assert all(map(torch.equal, gradients, expected))


@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
def test_a_graph_replays_with_other_offsets(fa_gpu, deterministic):
    offsets = fa_gpu.offsets([400, 1, 499])
    tensors = (*(x[0] for x in fa_gpu.qkv(900)), offsets, offsets)
    d_results = [torch.randn_like(tensors[0])]
    fa_gpu.gradients(tensors, d_results, causal=True, deterministic=deterministic)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gradients = fa_gpu.gradients(tensors, d_results, causal=True, deterministic=deterministic)
    for lengths in ([300, 300, 300], [10, 250, 70]):
        offsets.copy_(fa_gpu.offsets(lengths))
        graph.replay()
        fa_gpu.compare_gradients(gradients, tensors, d_results, causal=True)


TOKENS, WIDTH, HEADS, PERIOD, REPEATS = 32, 128, 2, 8, 20


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, x, attention):
        q, k, v = self.to_qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.from_heads(attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.positions = nn.Parameter(torch.randn(PERIOD, WIDTH).repeat(REPEATS, 1)[:-1])
        self.layer = Layer()
        self.predict = nn.Linear(WIDTH, TOKENS)

    def forward(self, text, attention):
        with torch.autocast(text.device.type, torch.bfloat16):
            x = self.layer(self.embed(text[:, :-1]) + self.positions, attention)
            return nn.functional.cross_entropy(self.predict(x).flatten(0, 1), text[:, 1:].flatten())


def loss_curve(model, texts, attention, compiled=False):
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    find_loss = torch.compile(model, fullgraph=True) if compiled else model
    losses = []
    for text in texts:
        loss = find_loss(text, attention)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_training_follows_pytorchs_loss_curve(compiled):
    """The texts repeat, so the model can predict them only by learning where to attend."""
    torch.manual_seed(0)
    model = Transformer().cuda()
    texts = torch.randint(TOKENS, (200, 16, PERIOD), device="cuda").repeat(1, 1, REPEATS)
    theirs = loss_curve(model, texts, nn.functional.scaled_dot_product_attention)
    ours = loss_curve(model, texts, fa_kernels.scaled_dot_product_attention, compiled)
    assert theirs[-1] < theirs[0] / 10
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.01)
