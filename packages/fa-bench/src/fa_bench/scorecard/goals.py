"""The speeds that the project aims for on an H100."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fa_bench.measure.kernels import Route
from fa_bench.measure.ladder import candidates
from fa_bench.measure.mask_suite import BUILT_IN, FLEX_CASES, MASKED, MOD_CALLS, PEERS
from fa_bench.measure.results import DIRECT_NAME, REFERENCE_NAMES, SDPA_NAME, Regime
from fa_bench.measure.suites import (
    DROP_INS,
    HOST_CALLS,
    LATENT_STEPS,
    MODELS,
    NEVER_TRAINED,
    SERVER_STEPS,
    WIDE_HEADS,
    training,
)
from fa_bench.report.recorded import RECORDED_V3
from fa_bench.scorecard.experiments import PORTABLE, PORTABLE_BACKWARD, RAGGED_LENGTHS
from fa_bench.scorecard.speedup import BEST_PEER, FA2, Runs, Speedup
from fa_configs.enums import DType, Pass
from fa_configs.sets import get_kernel_configs
from fa_configs.steps import STEPS, get_step
from fa_configs.workload import DECODE_SHAPES, STANDARD_SEQ_LENS, Workload

# By head size and causal, over cuDNN: the harmonic mean, length 16384, and the worst length.
_FORWARD = {
    (64, False): (1.13, 1.20, 1.03),
    (64, True): (1.13, 1.20, 1.03),
    (128, False): (1.15, 1.15, 1.05),
    (128, True): (1.16, 1.18, 1.05),
    (256, False): (1.09, 1.13, 1.02),
    (256, True): (1.09, 1.13, 1.02),
}
# By head size: the backward pass over cuDNN, and training over FlashAttention-3.
_TRAINING = {64: (0.95, 1.18), 128: (1.00, 1.12), 256: (0.95, 1.08)}
_SHARE_OF_LIMIT = {
    "even": 0.97,
    "draft4": 0.97,
    "d64": 0.92,
    "one_kv_head": 0.75,
    "spread": 0.98,
    "skewed": 0.95,
    "mixed": 1.00,
}
# Over the fastest peer: the forward pass, and training.
_MASKED: dict[str, tuple[float | None, float]] = {
    "key_padding": (1.5, 1.3),
    "causal_padded": (3.0, 3.0),
    "bias": (1.3, 1.2),
    "learnt_bias": (None, 1.8),
    "dropout_bert": (1.3, 1.2),
    "dropout_causal": (1.8, 1.3),
    **dict.fromkeys(FLEX_CASES, (1.5, 1.35)),
}
_HOST_TIME_RATIO = {"same_shapes": 1.0, "new_length": 1.25, "autocast": 1.2}  # the others: 1.3
# Release 0.1.0's speed over cuDNN's on tiny sequences. The goal is 0.6 of its time.
_TINY_SEQUENCES = {"swin_49": 206 / 122, "temporal_16": 526 / 309}
_V3 = [RECORDED_V3]


@dataclass(frozen=True)
class Goal:
    speedup: Speedup
    figure: str
    bound: float
    read: Callable[[Speedup, Runs], float] = Speedup.mean  # raises `NotMeasured`
    at_most: bool = False

    def is_met_by(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound


def all_goals() -> list[Goal]:
    kinds = (
        _dense,
        _awkward,
        _decoding,
        _fp8,
        _training,
        _models,
        _serving,
        _wide,
        _masks,
        _eager,
        _portable,
        _ladder,
    )
    return [goal for kind in kinds for goal in kind()]


def _standard(lengths: Sequence[int] = STANDARD_SEQ_LENS, **options: Any) -> list[Workload]:
    return [Workload.standard(length, **options) for length in lengths]


def _dense() -> Iterator[Goal]:
    for (d_head, causal), (mean, at_16k, worst) in _FORWARD.items():
        sweep = partial(_standard, d_head=d_head, causal=causal)
        bf16 = Speedup("dense", sweep())
        yield Goal(bf16, "vs cuDNN, mean", mean)
        yield Goal(Speedup("dense", sweep([16384])), "vs cuDNN at 16384", at_16k)
        yield Goal(bf16, "vs cuDNN, worst", worst, Speedup.worst)
        yield Goal(replace(bf16, rivals=_V3), "vs FA3, worst", 1, Speedup.worst)
        fp16 = Speedup("fp16", sweep(dtype=DType.FP16))
        yield Goal(fp16, "over bf16's ratio", 0.98, partial(_over, bf16))
    at_4k = Speedup("dense", _standard([4096]))
    yield Goal(at_4k, "noise (%) at 4096", 1, Speedup.noise_pct, at_most=True)


def _over(other: Speedup, speedup: Speedup, runs: Runs) -> float:
    return speedup.mean(runs) / other.mean(runs)


def _awkward() -> Iterator[Goal]:
    for causal in (False, True):
        sustained = Speedup("sustained", _standard([4096], causal=causal), regime=Regime.SUSTAINED)
        yield Goal(sustained, "vs cuDNN at 4096", 1.10)
        small = _standard([2048], batch=1, heads=8, causal=causal)
        yield Goal(Speedup("small", small), "vs cuDNN at 2048", 1)
    for dtype, spread, bound in ((DType.BF16, 16, 1.10), (DType.BF16, 64, 1), (DType.FP16, 64, 1)):
        wide = _standard([4096], dtype=dtype, logit_std=spread)
        yield Goal(Speedup("wide", wide), "vs cuDNN at 4096", bound)
    yield Goal(
        Speedup("ragged", [Workload.ragged(RAGGED_LENGTHS, causal=True)], [FA2]), "vs FA2", 1.8
    )
    window = Speedup("window", _standard([16384], window=(1024, 0)), [REFERENCE_NAMES["flex"]])
    yield Goal(window, "vs FlexAttention", 1.2)


def _decoding() -> Iterator[Goal]:
    shapes = [Workload.decoding(*shape) for shape in DECODE_SHAPES]
    # Both are at the memory's limit, so this only guards against a loss.
    yield Goal(Speedup("decode", shapes), "vs cuDNN, worst", 0.97, Speedup.worst)
    in_pages = [replace(each, page_size=16) for each in shapes]
    paged = Speedup("paged", in_pages, [REFERENCE_NAMES["contiguous"]])
    yield Goal(paged, "vs unpaged, worst", 1 / 1.07, Speedup.worst)


def _fp8() -> Iterator[Goal]:
    sweep, ours_in_16_bits = partial(_standard, dtype=DType.FP8), [REFERENCE_NAMES["16_bit"]]
    for causal in (False, True):
        yield Goal(Speedup("fp8", sweep(causal=causal), _V3), "vs FA3, mean", 1.15)
    yield Goal(Speedup("fp8", sweep([16384])), "TFLOP/s, 16384", 1170, Speedup.least_tflops)
    wide = Speedup("fp8_d256", sweep([16384], d_head=256), ours_in_16_bits)
    yield Goal(wide, "vs bf16, 16384", 1.35)
    cached = Workload.decoding(64, 4096, fp8_cache=True)
    yield Goal(Speedup("fp8_cache", [cached], ours_in_16_bits), "vs a bf16 cache", 1.6)


def _training() -> Iterator[Goal]:
    for causal, (d_head, (backward, over_v3)) in itertools.product(
        (False, True), _TRAINING.items()
    ):
        sweep = partial(_standard, d_head=d_head, causal=causal)
        yield Goal(Speedup("backward", sweep(pass_=Pass.BACKWARD)), "vs cuDNN, mean", backward)
        both = sweep(pass_=Pass.BOTH)
        yield Goal(Speedup("training", both, _V3), "vs FA3, mean", over_v3)
        yield Goal(Speedup("training", both, _V3), "vs FA3, worst", 1, Speedup.worst)
        if d_head == 128:
            yield Goal(Speedup("training", both), "vs cuDNN, mean", 1.04)
            fixed = sweep(pass_=Pass.BOTH, deterministic=True)
            yield Goal(Speedup("deterministic", fixed, _V3), "vs FA3, mean", 1.05)


def _models() -> Iterator[Goal]:
    over_peers = partial(Speedup, "models", rivals=BEST_PEER)
    # Neither FlashAttention-2 nor the record has a time for a narrower V.
    forward = [each for each in MODELS.values() if each.d_value is None]
    trained = [training(each) for each in forward if each.name not in NEVER_TRAINED]
    for workloads, worst, mean in ((forward, 1.00, 1.30), (trained, 1.03, 1.22)):
        yield Goal(over_peers(workloads), "vs peers, worst", worst, Speedup.worst)
        yield Goal(over_peers(workloads), "vs peers, geomean", mean, Speedup.geometric_mean)
    for name in ("qwen_vit_d80", "phi3_d96"):
        yield Goal(over_peers([MODELS[name]]), "vs peers", 1.18)
    for name, released in _TINY_SEQUENCES.items():
        yield Goal(Speedup("models", [MODELS[name]]), "vs cuDNN", released / 0.6)
    yield Goal(over_peers([training(MODELS["perceiver"])]), "vs peers", 1.03)
    fixed = training(MODELS["llama_8k"], deterministic=True)
    yield Goal(Speedup("models", [fixed], _V3), "vs FA3", 1.05)


def _serving() -> Iterator[Goal]:
    varlen, invariant = Route.VARLEN.value, Route.INVARIANT.value
    for name, bound in _SHARE_OF_LIMIT.items():
        both = Speedup("serving", [SERVER_STEPS[name]], ours=["default", varlen])
        yield Goal(both, "limit / our time", bound, Speedup.share_of_limit)
        one = replace(both, ours=["default"], rivals=[varlen])
        yield Goal(one, "gap between calls", 1.03, Speedup.gap, at_most=True)
        yield Goal(both, "pages of 1 / 16", 1.15, Speedup.paging_cost, at_most=True)
    for experiment, workload, bound in (
        ("invariant_prefill", MODELS["llama_8k"], 0.85),
        ("invariant_decode", SERVER_STEPS["even"], 0.95),
    ):
        yield Goal(Speedup(experiment, [workload], ["default"], [invariant]), "vs default", bound)


def _masks() -> Iterator[Goal]:
    for side, (pass_, mean) in enumerate(((Pass.FORWARD, 2.0), (Pass.BOTH, 1.7))):
        workloads = {name: replace(each, pass_=pass_) for name, each in MASKED.items()}
        for name, bounds in _MASKED.items():
            if (bound := bounds[side]) is not None:
                peers = [REFERENCE_NAMES[key] for key in PEERS[name]]
                yield Goal(Speedup("masks", [workloads[name]], peers), "vs peers", bound)
        flex = Speedup("masks", [workloads[name] for name in FLEX_CASES], [REFERENCE_NAMES["flex"]])
        yield Goal(flex, "geometric mean", mean, Speedup.geometric_mean)
        as_mod = Speedup("masks", [workloads["causal"]], [BUILT_IN])
        yield Goal(as_mod, "time / built-in", 1.1, Speedup.time_ratio, at_most=True)
    new, known = (Speedup("masks", [each], regime=Regime.EAGER) for each in MOD_CALLS.values())
    yield Goal(new, "host time (s)", 5, lambda call, runs: call.longest_ms(runs) / 1e3, True)
    yield Goal(known, "host time (ms)", 0.06, Speedup.longest_ms, at_most=True)


def _wide() -> Iterator[Goal]:
    over_pytorch = partial(Speedup, "wide_heads", rivals=[REFERENCE_NAMES["efficient"]])
    for workload in WIDE_HEADS.values():
        yield Goal(over_pytorch([workload]), "vs PyTorch", 3.6)
        yield Goal(over_pytorch([training(workload)]), "vs PyTorch", 7)
    for page_size in (None, 64):
        few, many = (replace(each, page_size=page_size) for each in LATENT_STEPS.values())
        yield Goal(Speedup("latent", [few]), "cache read (TB/s)", 2.7, Speedup.cache_tb_per_s)
        yield Goal(Speedup("latent", [many]), "TFLOP/s", 600, Speedup.least_tflops)


def _eager() -> Iterator[Goal]:
    for name, workload in HOST_CALLS.items():
        call = Speedup("host", [workload], [FA2], regime=Regime.EAGER)
        bound = _HOST_TIME_RATIO.get(name, 1.3)
        yield Goal(call, "time / PyTorch's", bound, Speedup.time_ratio, at_most=True)
    drop_in = partial(Speedup, rivals=[SDPA_NAME], regime=Regime.EAGER)
    for name in ("generate", "bert"):
        yield Goal(drop_in("transformers", [DROP_INS[name]]), "vs sdpa", 1)
    for name, bound in (("flux_block", 1), ("wan_block", 1.10), ("vit_l_training", 1)):
        yield Goal(drop_in("dropin", [DROP_INS[name]]), "vs its default", bound)
    yield Goal(drop_in("batching", [DROP_INS["generate_batch"]]), "vs its default", 1)
    activated = drop_in("dropin", [DROP_INS["activated"]], rivals=[DIRECT_NAME])
    yield Goal(activated, "added time (us)", 5, Speedup.added_us, at_most=True)


def _portable() -> Iterator[Goal]:
    forward = partial(Speedup, "portable", _standard([4096]), [FA2])
    tuned = [str(each) for each in get_kernel_configs("128,64") if each.dtype is DType.BF16]
    yield Goal(forward(tuned), "128,64 vs FA2", 1.04)
    yield Goal(forward([PORTABLE]), "default vs FA2", 1.10)
    backward = partial(Speedup, rivals=[FA2], ours=[PORTABLE_BACKWARD])
    for causal in (False, True):
        sweep = _standard(causal=causal, pass_=Pass.BACKWARD)
        yield Goal(backward("portable_backward", sweep), "vs FA2, mean", 1.05)
    grouped = replace(MODELS["llama_tp8"], pass_=Pass.BACKWARD)
    yield Goal(backward("portable_grouped", [grouped]), "vs FA2", 1)


def _ladder() -> Iterator[Goal]:
    race = partial(Speedup, "ladder", _standard([4096], dtype=DType.FP16))
    yield Goal(race(["src_1"], ["src_2"]), "src_2 vs src_1", 4)  # at the same tile
    for name, bound in (("src_7", 0.90), ("src_15", 1.00), (STEPS[-1].name, 2.05)):
        configs = [kernel.name for kernel in candidates(get_step(name), DType.FP16)]
        yield Goal(race([FA2], configs), f"{name} vs FA2", bound)
