"""The real kernels, each with one wait, barrier, fence or mask taken out, must fail."""

import dataclasses
import shutil
from typing import NamedTuple

import pytest
import torch

import fa_kernels
from fa_configs import DType
from fa_configs.defaults import default_config
from fa_kernels import reference
from fa_kernels.emulator import host_compiler
from fa_kernels.emulator.backend import EmulatorBackend
from fa_kernels.emulator.faults import KernelFault
from fa_kernels.runtime.backend import cpu_backend

SEEDS = range(4)
WRONG = "wrong result"


class Damage(NamedTuple):
    file: str
    text: str
    outcomes: set[str]  # which one comes first may depend on the order of the warps
    replacement: str = "{}"


NO_KEY_MASK = Damage("attention/mask.cuh", "scores.at(r, c) = -ptx::infinity();", {WRONG})

PORTABLE = {
    "copy wait": Damage(
        "arch/sm80/tile_copy.cuh", "ptx::copy_async_wait<kPending>();", {"missing wait"}
    ),
    "copy commit": Damage("arch/sm80/tile_copy.cuh", "ptx::copy_async_commit();", {"missing wait"}),
    "tile barrier": Damage("arch/sm80/tile_copy.cuh", "ptx::sync_cta();", {"race", "missing wait"}),
    "output barrier": Damage("kernels/forward/portable/kernel.cuh", "ptx::sync_cta();", {"race"}),
    "load mask": Damage(
        "arch/sm80/tile_copy.cuh",
        "copy_async_or_zero(shared, global, exists)",
        {"out of bounds"},
        "copy_async(shared, global)",
    ),
    "store mask": Damage(
        "arch/sm80/tile_copy.cuh", "if (exists) ptx::store", {"out of bounds"}, "ptx::store"
    ),
    "key mask": NO_KEY_MASK,
}

HOPPER = {
    "wait for a tile": Damage(
        "kernels/forward/hopper/consumer.cuh",
        "v_ring_.acquire()",
        {"missing wait", "race", WRONG},
        "v_ring_.slot()",
    ),
    "wait for a free slot": Damage(
        "arch/sm90/ring.cuh",
        "ptx::mbarrier_wait(empty_barrier(), lap_ ^ 1);",
        {"missing wait", "race"},
    ),
    "release": Damage(
        "kernels/forward/hopper/consumer.cuh",
        "k_ring_.release();",
        {"deadlock"},
        "k_ring_.advance();",
    ),
    "one reader's release": Damage(
        "kernels/forward/hopper/pipeline.cuh",
        "v_ring().init(kConsumerWarps,",
        {"missing wait", "race", "deadlock"},
        "v_ring().init(kConsumerWarps - 1,",
    ),
    "wgmma wait": Damage("arch/sm90/matmul.cuh", "ptx::wgmma_wait<kLater>();", {"missing wait"}),
    "wgmma fence": Damage(
        "kernels/forward/hopper/consumer.cuh", "ptx::wgmma_fence();", {"missing fence"}
    ),
    "barrier after init": Damage("kernels/forward/hopper/kernel.cuh", "ptx::sync_cta();", {"race"}),
    "fence after init": Damage(
        "kernels/forward/hopper/pipeline.cuh", "ptx::mbarrier_init_fence();", {"missing fence"}
    ),
    "passing the turn": Damage(
        "kernels/forward/hopper/consumer.cuh", "turn_.pass();", {"deadlock"}
    ),
    "proxy fence": Damage(
        "arch/sm90/output_staging.cuh", "ptx::async_proxy_fence();", {"missing fence"}
    ),
    "store wait": Damage(
        "arch/sm90/output_staging.cuh", "ptx::tma_store_wait_read<0>();", {"missing wait"}
    ),
    "row clipping": Damage(
        "arch/sm90/row_map.cuh",
        "clamp(run.count, 0, kBoxRows)",
        {WRONG, "out of bounds"},
        "kBoxRows",
    ),
    "key mask": NO_KEY_MASK,
}

CLUSTER = {
    "wait for the partner's room": Damage(
        "arch/sm90/cluster.cuh", "ptx::mbarrier_wait(room, lap);", {"missing wait", "race"}
    ),
    "report of room": Damage(
        "arch/sm90/cluster.cuh", "ptx::mbarrier_arrive_in_partner(room);", {"deadlock"}
    ),
    "wait for the ticket": Damage(
        "arch/sm90/cluster.cuh", "ptx::mbarrier_wait(ticket_full(), lap);", {"race", "missing wait"}
    ),
    "cluster barrier": Damage(
        "kernels/forward/hopper/kernel.cuh", "ptx::sync_cluster();", {"race"}
    ),
    "rank taken out of descriptors": Damage(
        "arch/sm90/cluster.cuh",
        " % (1 << 24)",
        {WRONG, "race", "missing wait", "out of bounds"},
        "",
    ),
}


@dataclasses.dataclass(frozen=True)
class LabelledBackend(EmulatorBackend):
    """Shares no plan and no loaded kernel with the tests whose headers are intact."""

    label: str

    def load(self, kernel):
        source = dataclasses.replace(kernel.source, text=f"{kernel.source.text}// {self.label}\n")
        return super().load(dataclasses.replace(kernel, source=source))


@pytest.fixture(scope="module")
def inputs():
    """Ragged in both directions, with enough tiles to go round the rings and the work queue."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, rows, 2, 128) for rows in (200, 420, 420)]
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


@pytest.fixture(scope="module")
def shared_inputs():
    """Enough keys to be shared, and enough pairs of heads for their tickets to be drawn."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 20, 20, 128), (1, 1030, 1, 128), (1, 1030, 1, 128)]
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


def apply(damage, folder):
    path = folder / damage.file
    assert damage.text in path.read_text(), "the kernel has changed: name the new text here"
    path.write_text(path.read_text().replace(damage.text, damage.replacement))


def outcome(arch, seed, inputs, label, sm_count=1):
    backend = LabelledBackend(arch, sm_count, label)
    try:
        with fa_kernels.emulate(arch, seed=seed), cpu_backend(backend):
            # Left to choose, these few queries would get the kernel that splits keys.
            out = fa_kernels.flash_attn_func(*inputs, config=default_config(arch, DType.BF16, 128))
    except KernelFault as fault:
        return fault.kind
    return "correct" if reference.output_accuracy(out, *inputs).passed else WRONG


@pytest.fixture
def source_copy(tmp_path, monkeypatch):
    copy = shutil.copytree(host_compiler.CSRC, tmp_path / "csrc")
    monkeypatch.setattr(host_compiler, "CSRC", copy)
    return copy


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_an_intact_copy_passes_with_every_seed(source_copy, inputs, arch):
    assert {outcome(arch, seed, inputs, "intact") for seed in SEEDS} == {"correct"}


@pytest.mark.parametrize(
    ("arch", "name"),
    [*(("sm_80", name) for name in PORTABLE), *(("sm_90a", name) for name in HOPPER)],
)
def test_a_kernel_fails_with_every_seed_without_its(source_copy, inputs, arch, name):
    damage = (PORTABLE if arch == "sm_80" else HOPPER)[name]
    apply(damage, source_copy)
    assert {outcome(arch, seed, inputs, name) for seed in SEEDS} <= damage.outcomes


def test_an_intact_cluster_passes_with_every_seed(source_copy, shared_inputs):
    assert {outcome("sm_90a", seed, shared_inputs, "intact", 2) for seed in SEEDS} == {"correct"}


@pytest.mark.parametrize("name", CLUSTER)
def test_a_cluster_fails_with_every_seed_without_its(source_copy, shared_inputs, name):
    apply(CLUSTER[name], source_copy)
    outcomes = {outcome("sm_90a", seed, shared_inputs, name, 2) for seed in SEEDS}
    assert outcomes <= CLUSTER[name].outcomes


def test_a_kernel_must_leave_its_counter_at_zero(source_copy, inputs):
    apply(
        Damage("schedule/ticket_counter.cuh", "takes - 1", set(), "takes"),
        source_copy,
    )
    backend = LabelledBackend("sm_90a", sm_count=1, label="no reset")
    with fa_kernels.emulate(), cpu_backend(backend), pytest.raises(RuntimeError, match="left its"):
        fa_kernels.flash_attn_func(*inputs, causal=True)
