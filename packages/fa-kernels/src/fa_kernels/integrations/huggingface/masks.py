"""The mask function. It runs once per forward pass and kind of layer, and keeps no matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from fa_kernels.integrations.huggingface.layouts import Dense, Layout, Packed, Programmed, Spans
from fa_kernels.integrations.huggingface.patterns import Pattern, Window, recognise
from fa_kernels.programs.tracer import Mod, trace

_FAR = 2**30  # beyond any place


@dataclass(eq=False)
class Mask:
    """What each layer receives as its `attention_mask`.

    To a model that computes with it, it is the matrix that eager attention would get.
    """

    shape: tuple[int, int, int, int]  # of that matrix: (batch, 1, queries, keys)
    device: torch.device
    dtype: torch.dtype
    function: Mod  # of places in the whole text
    use_vmap: bool  # it takes only single places
    pattern: Pattern  # what is known of that function
    offsets: tuple[int | Tensor, int | Tensor]  # the places of the first query and key
    real_keys: Tensor | None  # (batch, keys), False at padding
    layout: Layout | None = None
    is_window: bool = False  # but for documents, it is the pattern's window as kernels align it
    fits_any_shape: bool = False
    _matrix: Tensor | None = None

    ndim: ClassVar[int] = 4  # how models tell a finished mask from a padding mask

    def as_mod(self) -> Mod:
        """Numbers that vary become tensors, or each step of generation would be another program."""
        window, documents, _ = self.pattern
        mod = self._shifted() if window is None or documents is not None else self._banded(window)
        if (real_keys := self.real_keys) is None:
            return mod
        return lambda batch, head, query, key: mod(batch, head, query, key) & real_keys[batch, key]

    def _shifted(self) -> Mod:
        function = self.function
        first_query, first_key = [
            self._on_device(x) if isinstance(x, Tensor) or x else None for x in self.offsets
        ]
        # "sdpa" asks only about head 0.
        return lambda batch, head, query, key: function(
            batch, head.new_zeros(()), _moved(query, first_query), _moved(key, first_key)
        )

    def _banded(self, window: Window) -> Mod:
        """One program serves all windows."""
        if window.is_open:
            return lambda batch, head, query, key: key >= 0
        diagonal = self.offsets[0] - self.offsets[1]
        left, right = [_FAR if side < 0 else min(side, _FAR) for side in window]
        low, high = self._on_device(diagonal - left), self._on_device(diagonal + right)
        return lambda batch, head, query, key: (key - query >= low) & (key - query <= high)

    def _on_device(self, number: int | Tensor) -> Tensor:
        if isinstance(number, Tensor):
            return number.int()
        return torch.full((), number, dtype=torch.int32, device=self.device)

    def shown(self) -> Tensor:
        """The boolean matrix that "sdpa" would get."""
        batch, _, seq_q, seq_k = self.shape
        return masking_utils.sdpa_mask(  # type: ignore[no-any-return]
            *(batch, seq_q, seq_k),
            mask_function=self.as_mod(),
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )

    def matrix(self) -> Tensor:
        if self._matrix is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self._matrix = zeros.masked_fill(~self.shown(), torch.finfo(self.dtype).min)
        return self._matrix

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A move needs no matrix, since layouts follow a layer to its device."""
        given = (*args, *kwargs.values())
        is_move = all(isinstance(x, torch.device | str | int) for x in given)
        return self if is_move else self.matrix().to(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_as_tensors(args), **_as_tensors(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.matrix(), name)


def _on_matrix(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask.matrix(), name)(*_as_tensors(args))


_ARITHMETIC = ("neg", "add", "sub", "mul", "truediv", "radd", "rsub", "rmul")
for _name in ("getitem", "eq", "ne", "lt", "le", "gt", "ge", *_ARITHMETIC):
    setattr(Mask, f"__{_name}__", _on_matrix(f"__{_name}__"))


def _as_tensors(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_as_tensors(item) for item in value])
    if type(value) is dict:
        return {key: _as_tensors(item) for key, item in value.items()}
    return value.matrix() if isinstance(value, Mask) else value


def _moved(index: Any, offset: Tensor | None) -> Any:
    """The clamp tells the compiler that 32 bits are enough."""
    return index if offset is None else (index + offset).clamp(0, _FAR)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Mod = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    **_: Any,
) -> Mask | Tensor:
    if isinstance(attention_mask, Mask):  # `generate` makes it ahead for a static cache
        return attention_mask
    device = torch.device(device) if isinstance(device, str) else device
    window, documents, compiles = pattern = recognise(mask_function, device)
    real_keys = None
    if attention_mask is not None:
        real_keys = _real_keys(attention_mask, batch_size, kv_length, kv_offset)
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache advances it in place
        ends_together = False
    else:
        ends_together = q_offset + q_length == kv_offset + kv_length

    shape, offsets = (batch_size, 1, q_length, kv_length), (q_offset, kv_offset)
    mask = Mask(shape, device, dtype, mask_function, use_vmap, pattern, offsets, real_keys)
    layout: Layout | None = None
    if window is not None and real_keys is None and (ends_together or window.is_open):
        mask.is_window = True
        if documents is None:
            # Without a padding mask, transformers may not know how many keys cross attention has.
            mask.fits_any_shape = attention_mask is None and window.is_open
            mask.layout = Dense(window)
            return mask
        if ends_together and not q_offset and not kv_offset and documents.shape == shape[::3]:
            layout = _packed(window, documents)
    elif window is not None and documents is None and not torch.is_grad_enabled():
        layout = _spans(window, mask, ends_together)
    if not compiles:
        return mask.shown()
    mask.layout = layout or Programmed(*trace(device, None, mask.as_mod()))
    return mask


def _real_keys(mask: Tensor, batch_size: int, length: int, offset: int) -> Tensor | None:
    """(batch, keys), False at padding. None if there is known to be no padding."""
    shape = mask.shape
    if len(shape) != 2 or shape[0] != batch_size:
        raise ValueError(
            f"attention_mask must have the shape ({batch_size}, tokens), not {tuple(shape)}"
        )
    if offset or shape[1] != length:
        mask = mask[:, offset : offset + length]
        if mask.shape[1] < length:  # a static cache has room for tokens yet to come
            mask = pad(mask, (0, length - mask.shape[1]))
    return None if not is_tracing(mask) and mask.all() else mask


def _packed(window: Window, documents: Tensor) -> Packed | None:
    """If each document is one run. A graph cannot ask that, nor how many there are."""
    if is_tracing(documents):
        return None
    before, after = documents[:, :-1], documents[:, 1:]
    if not (before <= after).all():
        return None
    starts = pad(before < after, (1, 0), value=True).flatten()
    offsets = pad(starts, (0, 1), value=True).nonzero().flatten().int()
    return Packed(window, offsets, offsets)


def _spans(window: Window, mask: Mask, ends_together: bool) -> Spans | None:
    """If the keys that each row's queries see are one run, which a causal row sees to its end."""
    (batch, _, seq_q, seq_k), real_keys = mask.shape, mask.real_keys
    sees_same_keys = seq_q == 1 or window.is_open
    cannot_look = real_keys is not None and is_tracing(real_keys)
    if cannot_look or not (sees_same_keys or window.right == 0):
        return None
    places = torch.arange(seq_k, device=mask.device)
    first_query = mask.offsets[0] - mask.offsets[1]
    keys = torch.ones_like(places, dtype=torch.bool) if real_keys is None else real_keys
    if window.left >= 0:
        keys = keys & (places >= first_query - window.left)
    if window.right >= 0 and not ends_together:
        keys = keys & (places < first_query + seq_q + window.right)
    keys = keys.expand(batch, -1)
    starts = keys.byte().argmax(1).int()
    ends = starts + keys.sum(1, dtype=torch.int32)
    if real_keys is not None:
        end = ends[:, None] if sees_same_keys else first_query + seq_q
        if not torch.equal(keys, (places >= starts[:, None]) & (places < end)):  # the host waits
            return None
    return Spans(Window() if sees_same_keys else window, starts, ends)
