"""How often does speculative softmax have to redo a tile on a real model's activations?

Runs a pretrained model over a text under the emulator, which counts guesses and misses, and
compares its logits with eager attention's. It needs no GPU.

    python examples/speculation_on_a_real_model.py examples/long_prompt.txt --dtype float16
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fa_kernels

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=argparse.FileType(encoding="utf-8-sig"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=1024)
parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
parser.add_argument("--arch", choices=["sm_80", "sm_90a"], default="sm_90a")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer(args.text.read(), return_tensors="pt").input_ids[:, : args.tokens]
if tokens.shape[1] < args.tokens:
    parser.error(f"the text has {tokens.shape[1]} tokens: give a longer one, or lower --tokens")


def load(dtype, attention):
    return AutoModelForCausalLM.from_pretrained(
        args.model, dtype=dtype, attn_implementation=attention
    )


def report(name, guesses, misses):
    rate = f"{misses / guesses:.2%}" if guesses else "-"
    print(f"{name:<28} {guesses:>8} {misses:>8} {rate:>8}", flush=True)


def watch(name, module, emulation):
    """Reports what the emulator counts while `module` runs."""
    before = {}

    def start(*_):
        before.update(guesses=emulation.softmax_guesses, misses=emulation.softmax_misses)

    def stop(*_):
        guesses = emulation.softmax_guesses - before["guesses"]
        report(name, guesses, emulation.softmax_misses - before["misses"])

    module.register_forward_pre_hook(start)
    module.register_forward_hook(stop)


torch.set_grad_enabled(False)
model = load(args.dtype, fa_kernels.register_transformers())
print(f"{'':<28} {'guesses':>8} {'misses':>8} {'rate':>8}")
with fa_kernels.emulate(args.arch) as emulation:
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Attention"):
            watch(name, module, emulation)
    ours = model(tokens).logits[0].float()
report("all layers", emulation.softmax_guesses, emulation.softmax_misses)

eager = load(args.dtype, "eager")(tokens).logits[0].float()
exact = load("float32", "eager")(tokens).logits[0]
print(f"\nLogits in {args.dtype}, against eager attention in float32:")
for name, logits in (("fa_kernels", ours), ("eager", eager)):
    error = (logits - exact).abs()
    agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
    print(
        f"{name:<10} largest error {error.max():.3f}, mean error {error.mean():.4f}, "
        f"same top token {agreement:.1%}"
    )
