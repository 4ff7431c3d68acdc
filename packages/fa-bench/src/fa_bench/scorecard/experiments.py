"""The runs that the goals are read from. Each is a command line of fa-bench."""

from fa_configs.architectures import HOPPER
from fa_configs.defaults import default_backward_config, default_config
from fa_configs.enums import DType

PORTABLE = str(default_config("sm_80", DType.BF16, 128))
PORTABLE_BACKWARD = str(default_backward_config(HOPPER, DType.BF16, 128, "portable"))
RAGGED_LENGTHS = 2 * (130, 250, 500, 1000, 2100, 4000, 8200)

_MASKS = "--masks full,causal"
_EVERY_CASE = f"--d-heads 64,128,256 {_MASKS}"
_INVARIANT = "--batch-invariant --references none"

EXPERIMENTS = {
    "dense": f"time {_EVERY_CASE}",
    "fp16": f"time {_EVERY_CASE} --dtype fp16 --references cudnn",
    "sustained": f"time --seq-lens 4096 {_MASKS} --regime sustained --references cudnn",
    "wide": "time --seq-lens 4096 --dtype bf16,fp16 --logit-std 16,64 --references cudnn",
    "small": f"time --seq-lens 2048 --batch 1 --heads 8 {_MASKS} --references cudnn",
    "decode": "time --decode --references cudnn",
    "paged": "time --decode --page-sizes 16 --references contiguous",
    "fp8": f"time --dtype fp8 {_MASKS} --references cudnn,quantizing",
    "fp8_d256": "time --dtype fp8 --d-heads 256 --seq-lens 16384 --references 16_bit",
    "fp8_cache": "time --decode --fp8-cache --batch 64 --seq-lens 4096 --references 16_bit",
    "ragged": f"time --ragged {','.join(map(str, RAGGED_LENGTHS))} --causal --references v2",
    "window": "time --window 1024 --seq-lens 16384 --references flex",
    "backward": f"time --pass backward {_EVERY_CASE} --references cudnn",
    "training": f"time --pass both {_EVERY_CASE} --references cudnn",
    "deterministic": f"time --deterministic {_MASKS} --references cudnn",
    "models": "time --suite models --references v2,cudnn",
    "serving": "time --suite serving",
    "wide_heads": "time --suite wide",
    "latent": "time --suite latent --page-sizes 0,64",
    "invariant_prefill": f"time --suite models --only llama_8k --pass forward {_INVARIANT}",
    "invariant_decode": f"time --suite serving --only even --page-sizes 16 {_INVARIANT}",
    "masks": "masks",
    "host": "eager",
    "transformers": "eager --only generate,bert --num-repeats 7",
    "dropin": "eager --only activated,flux_block,wan_block,vit_l_training --num-repeats 7",
    "batching": "eager --only generate_batch --num-repeats 1",
    "portable": (
        f"time --kernels 128,64 --kernels '{PORTABLE}' --dtype bf16 --seq-lens 4096 --references v2"
    ),
    "portable_backward": f"time --kernels '{PORTABLE_BACKWARD}' {_MASKS} --references v2",
    "portable_grouped": (
        f"time --suite models --only llama_tp8 --pass backward --kernels '{PORTABLE_BACKWARD}' "
        "--references v2"
    ),
    "ladder": "ladder",
}
