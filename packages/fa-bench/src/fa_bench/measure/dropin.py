"""Other libraries' models with random weights, as they come and on our attention."""

import importlib
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fa_kernels
from fa_bench.measure.device import Gpu
from fa_bench.measure.eager import Side, race_eagerly
from fa_bench.measure.results import DIRECT_NAME, SDPA_NAME, Results, Role
from fa_configs.workload import Workload
from fa_profile.command import CommandError

TEXT_TOKENS = 512  # of both diffusion models
WAN_FFN_WIDTH = 8960  # Wan 2.1, 1.3B
VIT = {"model_name": "vit_large_patch16_224"}
# Eight layers of Llama 3 8B, and BERT-base. The workload gives the heads and their size.
LLAMA = {"num_hidden_layers": 8, "intermediate_size": 14336, "vocab_size": 128256}
BERT = {"num_hidden_layers": 12, "intermediate_size": 3072}
NEW_TOKENS = 32
BATCH_NEW_TOKENS, SHORTEST_PROMPT = 64, 100
MAX_DIFFERENCE = 0.1  # of the two outputs, relative to their norm
MIN_SAME_TOKENS = 0.5  # random weights make many near ties

_Context = Callable[[], AbstractContextManager[Any]]
_activated = partial(fa_kernels.activate, strict=True)


class _Case(NamedTuple):
    run: Callable[[], Tensor]
    calls: int  # in a turn
    ours: _Context = _activated
    theirs: _Context = nullcontext
    compared: Callable[[], Tensor] | None = None  # if not what `run` returns


def time_drop_ins(gpu: Gpu, workloads: Sequence[Workload], rounds: int, results: Results) -> None:
    """Adds a race for each of `suites.DROP_INS`."""
    for workload in workloads:
        torch.manual_seed(0)
        if workload.name == "activated":
            _race_calls(gpu, workload, rounds, results)
        else:
            _race_models(gpu, workload, rounds, results)


def _race_calls(gpu: Gpu, workload: Workload, rounds: int, results: Results) -> None:
    """What the way through PyTorch's dispatcher adds to the host's time."""
    shape = 3, workload.batch, workload.heads, workload.seq_q, workload.d_head
    q, k, v = torch.randn(shape, dtype=torch.bfloat16, device=gpu.device)
    direct = partial(fa_kernels.scaled_dot_product_attention, q, k, v)
    routed = partial(functional.scaled_dot_product_attention, q, k, v)
    with _activated():
        if not torch.equal(routed(), direct()):
            results.failures.append(f"default is wrong on {workload}: it differs from our function")
            return
        sides = [
            Side(DIRECT_NAME, Role.REFERENCE, nullcontext, lambda: direct),
            Side("default", Role.KERNEL, nullcontext, lambda: routed),
        ]
        results.measurements += race_eagerly(gpu, workload, sides, rounds, calls=20)


def _race_models(gpu: Gpu, workload: Workload, rounds: int, results: Results) -> None:
    with gpu.device:
        case = _CASES[str(workload.name)](workload)
    outputs: dict[str, Tensor] = {}

    def side(name: str, role: Role, context: _Context) -> Side:
        def call() -> None:
            outputs[name] = case.run()
            gpu.synchronize()

        return Side(name, role, context, lambda: call)

    sides = [side(SDPA_NAME, Role.REFERENCE, case.theirs), side("default", Role.KERNEL, case.ours)]
    measurements = race_eagerly(gpu, workload, sides, rounds, case.calls)
    if case.compared:
        for each in sides:
            with each.context():
                outputs[each.name] = case.compared()
    if problem := _disagreement(outputs["default"], outputs[SDPA_NAME]):
        results.failures.append(f"default is wrong on {workload}: {problem}")
    else:
        results.measurements += measurements


def _disagreement(ours: Tensor, theirs: Tensor) -> str | None:
    if not ours.is_floating_point():
        same = (ours == theirs).float().mean().item()
        return None if same >= MIN_SAME_TOKENS else f"only {same:.0%} of first tokens are sdpa's"
    difference = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
    return None if difference <= MAX_DIFFERENCE else f"it differs from sdpa by {difference:.0%}"


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise CommandError(f"this model needs {package} ({error}): pip install {package}") from None


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _flux_block(workload: Workload) -> _Case:
    batch, width = workload.batch, workload.heads * workload.d_head
    flux = _library("diffusers.models.transformers.transformer_flux")
    block = flux.FluxTransformerBlock(width, workload.heads, workload.d_head).bfloat16()
    image, text = (
        _randn(batch, workload.seq_q - TEXT_TOKENS, width),
        _randn(batch, TEXT_TOKENS, width),
    )
    angles = torch.randn(workload.seq_q, workload.d_head // 2).repeat_interleave(2, -1)
    inputs = image, text, _randn(batch, width), (angles.cos(), angles.sin())
    return _Case(torch.no_grad()(lambda: block(*inputs)[1]), calls=10)


def _wan_block(workload: Workload) -> _Case:
    batch, width = workload.batch, workload.heads * workload.d_head
    wan = _library("diffusers.models.transformers.transformer_wan")
    block = wan.WanTransformerBlock(width, WAN_FFN_WIDTH, workload.heads, cross_attn_norm=True)
    block = block.bfloat16()
    video, text = _randn(batch, workload.seq_q, width), _randn(batch, TEXT_TOKENS, width)
    angles = torch.randn(1, workload.seq_q, 1, workload.d_head // 2).repeat_interleave(2, -1)
    inputs = video, text, _randn(batch, 6, width), (angles.cos(), angles.sin())
    return _Case(torch.no_grad()(lambda: block(*inputs)), calls=3)


def _vit_training(workload: Workload) -> _Case:
    model = _library("timm").create_model(**VIT).bfloat16()
    images = _randn(workload.batch, 3, *model.patch_embed.img_size)
    labels = torch.randint(model.num_classes, (workload.batch,))

    def step() -> Tensor:
        """It returns a gradient that has passed through the attention of every layer."""
        model.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        gradient: Tensor = model.blocks[0].attn.qkv.weight.grad
        return gradient

    return _Case(step, calls=2)


def _transformer(workload: Workload, kind: str, **settings: Any) -> Any:
    transformers, heads = _library("transformers"), workload.heads
    sizes = {"hidden_size": heads * workload.d_head, "num_attention_heads": heads}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    auto = transformers.AutoModelForCausalLM if workload.causal else transformers.AutoModel
    return auto.from_config(config, dtype=torch.bfloat16).eval()


def _llama(workload: Workload) -> Any:
    heads = workload.kv_heads
    return _transformer(workload, "llama", **LLAMA, num_key_value_heads=heads, pad_token_id=0)


def _by_name(model: Any, run: Callable[[], Tensor], calls: int) -> _Case:
    """Both sides share a model of transformers, and name its attention."""

    @contextmanager
    def using(attention: str) -> Iterator[None]:
        model.set_attn_implementation(attention)
        with torch.no_grad():
            yield

    ours = fa_kernels.register_transformers()
    return _Case(run, calls, partial(using, ours), partial(using, "sdpa"))


def _prompt(model: Any, workload: Workload) -> dict[str, Tensor]:
    tokens = torch.randint(model.config.vocab_size, (workload.batch, workload.seq_q))
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _bert(workload: Workload) -> _Case:
    inputs = _prompt(model := _transformer(workload, "bert", **BERT), workload)
    return _by_name(model, lambda: model(**inputs)[0], calls=10)


def _generate(workload: Workload) -> _Case:
    inputs = _prompt(model := _llama(workload), workload)
    exactly = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    case = _by_name(model, partial(model.generate, **inputs, do_sample=False, **exactly), calls=1)
    return case._replace(compared=lambda: model.base_model(**inputs)[0])


def _generate_batch(workload: Workload) -> _Case:
    model = _llama(workload)
    draw = random.Random(0)
    prompts = [
        draw.choices(
            range(model.config.vocab_size), k=draw.randint(SHORTEST_PROMPT, workload.seq_q)
        )
        for _ in range(workload.batch)
    ]
    settings = _library("transformers").GenerationConfig(
        max_new_tokens=BATCH_NEW_TOKENS, do_sample=False, eos_token_id=-1
    )

    def generate() -> Tensor:
        """The first new token of each prompt. Later ones part ways at any near tie."""
        requests = sorted(
            model.generate_batch(prompts, settings).values(), key=lambda r: r.prompt_ids
        )
        if [len(each.generated_tokens) for each in requests] != [BATCH_NEW_TOKENS] * len(prompts):
            raise CommandError("generate_batch left requests unfinished; its log says why")
        return torch.tensor([each.generated_tokens[0] for each in requests])

    return _by_name(model, generate, calls=1)


_CASES = {
    "generate": _generate,
    "bert": _bert,
    "flux_block": _flux_block,
    "wan_block": _wan_block,
    "vit_l_training": _vit_training,
    "generate_batch": _generate_batch,
}
