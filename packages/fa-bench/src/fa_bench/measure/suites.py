"""Named workloads: the attention calls of real models, and the steps of a server."""

from dataclasses import replace

from fa_configs.enums import DType, Pass
from fa_configs.workload import Workload

# What an H100 SXM reaches in a plain copy, and in a large matrix product.
LIMIT_BYTES_PER_S = 3e12
LIMIT_FLOP_PER_S = 750e12

# Batch, heads, KV heads, queries, keys, head size.
_FULL = {
    "vit_b": (256, 12, 12, 197, 197, 64),
    "dino_l": (64, 16, 16, 257, 257, 64),
    "bert_128": (256, 12, 12, 128, 128, 64),
    "minilm_d32": (256, 12, 12, 256, 256, 32),
    "swin_49": (4096, 3, 3, 49, 49, 32),
    "temporal_16": (4096, 8, 8, 16, 16, 64),
    "siglip_d72": (32, 16, 16, 729, 729, 72),
    "qwen_vit_d80": (4, 16, 16, 4096, 4096, 80),
    "sd15_d40": (8, 8, 8, 4096, 4096, 40),
    "sd15_d160": (16, 8, 8, 1024, 1024, 160),
    "sdxl_cross": (8, 10, 10, 4096, 77, 64),
    "flux": (1, 24, 24, 4608, 4608, 128),
    "wan": (1, 12, 12, 32760, 32760, 128),
    "wan_cross": (1, 12, 12, 32760, 512, 128),
    "whisper": (8, 20, 20, 1500, 1500, 64),
    "perceiver": (2, 8, 8, 256, 50000, 64),
    "chunk_128": (1, 32, 8, 128, 32768, 128),
    "one_query": (4, 32, 8, 1, 16384, 128),
}
_CAUSAL = {
    "gpt2": (16, 12, 12, 1024, 1024, 64),
    "phi3_d96": (4, 32, 32, 4096, 4096, 96),
    "llama_512": (1, 32, 8, 512, 512, 128),
    "llama_2k": (1, 32, 8, 2048, 2048, 128),
    "llama_8k": (1, 32, 8, 8192, 8192, 128),
    "llama_tp8": (1, 8, 1, 8192, 8192, 128),
    "qwen_7b": (1, 28, 4, 4096, 4096, 128),
    "gemma_d256": (1, 8, 4, 4096, 4096, 256),
}
MODELS = {
    name: Workload(*shape, causal=name in _CAUSAL, name=name)
    for name, shape in (_FULL | _CAUSAL).items()
}
MODELS["deepseek_tp8"] = Workload(
    1, 16, 16, 4096, 4096, 192, causal=True, d_value=128, name="deepseek_tp8"
)
NEVER_TRAINED = ("chunk_128", "one_query")
ALSO_DETERMINISTIC = ("gpt2", "llama_8k")

SERVER_STEPS = {
    str(step.name): step
    for step in (
        Workload.step(64 * [(1, 4096)], name="even"),
        Workload.step(32 * [(4, 8192)], name="draft4"),
        Workload.step(64 * [(1, 4096)], 64, heads=64, name="d64"),
        Workload.step(32 * [(1, 8192)], heads=8, kv_heads=1, name="one_kv_head"),
        Workload.step([(1, 200 + 13 * i * i) for i in range(48)], name="spread"),
        Workload.step([(1, 131072), *63 * [(1, 1024)]], name="skewed"),
        Workload.step([*63 * [(1, 4096)], (512, 8192)], name="mixed"),
    )
}
PAGE_SIZES = (16, 1)

WIDE_HEADS = {
    "d512_vae": Workload(1, 1, 1, 16384, 16384, 512, name="d512_vae"),
    "d512_causal": Workload(2, 8, 8, 4096, 4096, 512, causal=True, name="d512_causal"),
}
LATENT_STEPS = {
    name: Workload.decoding(128, 4096, 576, heads=heads, kv_heads=1, d_value=512, name=name)
    for name, heads in (("latent_16", 16), ("latent_128", 128))
}

SUITES = {"models": MODELS, "serving": SERVER_STEPS, "wide": WIDE_HEADS, "latent": LATENT_STEPS}

# Timed by the host's clock. A whole model's workload is the attention call of its prompt.
_SMALL_CALL = Workload.standard(128, batch=1, heads=8)
HOST_CALLS = {
    name: replace(_SMALL_CALL, name=name, pass_=Pass.BOTH if "training" in name else Pass.FORWARD)
    for name in (
        *("same_shapes", "new_length", "autocast", "training", "autocast_training"),
        *("append", "append_new_int"),
    )
}
DROP_INS = {
    "generate": Workload(1, 32, 8, 1024, 1024, 128, causal=True, name="generate"),
    "bert": Workload(1, 12, 12, 128, 128, 64, name="bert"),
    "activated": replace(_SMALL_CALL, name="activated"),
    "flux_block": replace(MODELS["flux"], name="flux_block"),
    "wan_block": replace(MODELS["wan"], name="wan_block"),
    "vit_l_training": Workload(128, 16, 16, 197, 197, 64, pass_=Pass.BOTH, name="vit_l_training"),
    "generate_batch": Workload(64, 32, 8, 4000, 4000, 128, causal=True, name="generate_batch"),
}


def training(workload: Workload, deterministic: bool = False) -> Workload:
    return replace(workload, pass_=Pass.BOTH, deterministic=deterministic)


def usual_passes(model: Workload) -> list[Workload]:
    """The forward pass, then training where the model is trained on this shape."""
    passes = [model] if model.name in NEVER_TRAINED else [model, training(model)]
    return passes + [training(model, deterministic=True)] * (model.name in ALSO_DETERMINISTIC)


def limit_ms(step: Workload) -> float:
    """Over the sequences, the sum of the longer of reading K and V and multiplying."""
    total_s = 0.0
    for queries, keys in step.sequences:
        alone = replace(step, batch=1, seq_q=queries, seq_k=keys, lengths=None, query_lengths=None)
        elements = keys * step.kv_heads * (step.d_head + step.value_width)
        reading_s = elements * step.kv_dtype.size_bytes / LIMIT_BYTES_PER_S
        flop_per_s = LIMIT_FLOP_PER_S * (2 if step.dtype is DType.FP8 else 1)
        total_s += max(reading_s, alone.matmul_flop / flop_per_s)
    return 1000 * total_s
