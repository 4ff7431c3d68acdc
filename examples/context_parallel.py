"""Causal attention over a sequence that is split across ranks.

    torchrun --nproc-per-node 2 examples/context_parallel.py

Each rank keeps its own queries, attends to every earlier rank's keys and then to its own, and
merges the parts. With a GPU for each rank it uses NCCL; otherwise gloo and the emulator.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor

import fa_kernels
from fa_kernels import reference


class AllGather(torch.autograd.Function):
    """Every rank's tensor, stacked. Each gets back the sum of all ranks' gradients for its own."""

    @staticmethod
    def forward(ctx, own: Tensor) -> Tensor:
        everyone = own.new_empty(dist.get_world_size(), *own.shape)
        dist.all_gather(list(everyone), own.contiguous())
        return everyone

    @staticmethod
    def backward(ctx, gradients: Tensor) -> Tensor:
        total = gradients.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total)
        return total[dist.get_rank()].to(gradients.dtype)


def context_parallel_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q, k and v are this rank's slice of the sequence: (batch, seq / ranks, heads, d)."""
    rank = dist.get_rank()
    shards = AllGather.apply(torch.stack([k, v]))
    parts = [
        fa_kernels.flash_attn_func(q, *shards[source], causal=source == rank, return_lse=True)
        for source in range(rank + 1)
    ]
    outs, lses = zip(*parts, strict=True)
    return fa_kernels.merge_attention(outs, lses)[0]


def with_gradients(attend, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs)
    return [out, *torch.autograd.grad(out, inputs, d_out)]


def matches_one_process(device: torch.device) -> bool:
    """Holds this rank's output and gradients to those of attention over the whole sequence."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    whole = torch.randn(4, 1, 160 * ranks, 2, 64).to(device, torch.bfloat16)

    def own(tensor: Tensor) -> Tensor:
        return tensor.chunk(ranks, dim=1)[rank]

    def in_one_process(dtype: torch.dtype) -> list[Tensor]:
        def attend(*qkv: Tensor) -> Tensor:
            return reference.attention(*qkv, causal=True, dtype=dtype)[0]

        return [own(result) for result in with_gradients(attend, *whole.to(dtype))]

    results = with_gradients(context_parallel_attention, *map(own, whole))
    exact, plain = in_one_process(torch.float64), in_one_process(torch.bfloat16)
    factors = [reference.OUTPUT_FACTOR] + 3 * [reference.GRADIENT_FACTOR]
    checks = list(map(reference.accuracy, results, exact, plain, factors))
    for name, check in zip(("out", "dq", "dk", "dv"), checks, strict=True):
        verdict = "ok" if check.passed else "WRONG"
        sys.stdout.write(f"rank {rank} {name}: error {check.error:.4f}, {verdict}\n")
    return all(check.passed for check in checks)


def main() -> int:
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Start it with: torchrun --nproc-per-node 2 {sys.argv[0]}")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo")
    with torch.cuda.device(device) if on_gpus else fa_kernels.emulate("sm_90a"):
        passed = matches_one_process(device)
    dist.destroy_process_group()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
