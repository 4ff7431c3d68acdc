"""An attention problem to run, and the FLOPs and bytes that it takes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from fa_configs.config import HEAD_TILES, LATENT_TILE, head_tile
from fa_configs.enums import DType, Pass

STANDARD_HEADS = 16
STANDARD_SEQ_LENS = (512, 1024, 2048, 4096, 8192, 16384)
DECODE_SHAPES = ((1, 8192), (1, 131072), (16, 8192), (128, 2048))  # batch, cache length
NO_WINDOW = (-1, -1)

# Matrix products that are as wide as Q, and as wide as V.
_MATMULS = {Pass.FORWARD: (1, 1), Pass.BACKWARD: (3, 2), Pass.BOTH: (4, 3)}
# Backward moves each tensor and its gradient.
_TRANSFERS = {Pass.FORWARD: 1, Pass.BACKWARD: 2, Pass.BOTH: 3}
# A stored workload has these only where they are set.
OPTIONAL_KEYS = ("d_value", "deterministic", "query_lengths", "name", "fp8_cache")


def standard_batch(seq_len: int) -> int:
    """16 sequences, or as many as make 65,536 tokens if that is fewer."""
    return max(1, min(16, 65536 // max(seq_len, 1)))


@dataclass(frozen=True)
class Workload:
    """Shapes, mask and pass. `standard`, `ragged`, `decoding` and `step` build the usual kinds."""

    batch: int
    heads: int
    kv_heads: int
    seq_q: int
    seq_k: int
    d_head: int
    dtype: DType = DType.BF16
    causal: bool = False  # masks align bottom-right
    window: tuple[int, int] = NO_WINDOW  # keys seen to the (left, right); negative is no bound
    lengths: tuple[int, ...] | None = None  # of a ragged batch; seq_q and seq_k are the longest
    decode: bool = False  # K and V are a cache
    page_size: int | None = None  # of a paged cache; None is contiguous
    pass_: Pass = Pass.FORWARD
    logit_std: float = 1.0  # standard deviation of the scaled scores
    d_value: int | None = None  # the head size of V, if it is not d_head
    deterministic: bool = False  # the gradients must have the same bits in every run
    query_lengths: tuple[int, ...] | None = None  # of a server's step; `lengths` count its keys
    name: str | None = None  # in a suite
    fp8_cache: bool = False  # K and V are FP8, and `dtype` is only that of Q

    def __post_init__(self) -> None:
        for name in ("batch", "heads", "kv_heads", "seq_q", "seq_k", "d_head"):
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        if not isinstance(self.dtype, DType) or not isinstance(self.pass_, Pass):
            raise TypeError(f"expected a DType and a Pass, not {self.dtype!r} and {self.pass_!r}")
        if not self.is_latent:
            head_tile(self.d_head)
        if self.d_value is not None and (self.d_value % 8 or self.d_value < 1):
            raise ValueError(f"d_value must be a positive multiple of 8, not {self.d_value}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads {self.heads} must be a multiple of kv_heads {self.kv_heads}")
        if len(self.window) != 2:
            raise ValueError(f"window must be (left, right), not {self.window}")
        if not 0 <= self.logit_std < math.inf:
            raise ValueError(f"logit_std must be finite and not negative, not {self.logit_std}")
        if self.deterministic and self.pass_ is Pass.FORWARD:
            raise ValueError("deterministic needs a backward pass: outputs always are")
        if self.fp8_cache and self.dtype is DType.FP8:
            raise ValueError(
                "fp8_cache is for 16-bit queries: with fp8 ones, K and V are FP8 anyway"
            )
        if self.kv_dtype is DType.FP8 and self.pass_ is not Pass.FORWARD:
            raise ValueError("FP8 has no backward pass")
        if self.decode and (self.pass_ is not Pass.FORWARD or (self.lengths and not self.is_step)):
            raise ValueError("decode has no backward pass, and ragged lengths only in a step")
        if self.page_size is not None:
            if not self.decode:
                raise ValueError("page_size needs decode")
            if self.page_size < 1:
                raise ValueError(f"page_size must be positive, not {self.page_size}")
        if self.is_step and not (self.lengths and self.page_size):
            raise ValueError("query_lengths needs lengths, decode and page_size")
        if self.lengths is not None:
            queries = self.lengths if self.query_lengths is None else self.query_lengths
            if any(len(each) != self.batch or min(each) < 0 for each in (queries, self.lengths)):
                raise ValueError(f"lengths must be {self.batch} (the batch) numbers from 0 up")
            if (self.seq_q, self.seq_k) != (max(queries), max(self.lengths)):
                raise ValueError("seq_q and seq_k must both be the longest of lengths")

    @classmethod
    def standard(cls, seq_len: int, d_head: int = 128, **options: Any) -> "Workload":
        """Self-attention with 16 heads and `standard_batch`. `options` set any other field."""
        heads = options.get("heads", STANDARD_HEADS)
        usual = {"batch": standard_batch(seq_len), "heads": heads, "kv_heads": heads}
        return cls(seq_q=seq_len, seq_k=seq_len, d_head=d_head, **usual | options)

    @classmethod
    def ragged(cls, lengths: Iterable[int], d_head: int = 128, **options: Any) -> "Workload":
        """Self-attention over sequences of different lengths, packed end to end."""
        lengths = tuple(lengths)
        if not any(lengths):
            raise ValueError("lengths must hold at least one sequence that is not empty")
        return cls.standard(max(lengths), d_head, batch=len(lengths), lengths=lengths, **options)

    @classmethod
    def decoding(cls, batch: int, cache_len: int, d_head: int = 128, **options: Any) -> "Workload":
        """One new token a sequence against a KV cache, with 32 heads and 8 KV heads."""
        usual: dict[str, Any] = {"heads": 32, "kv_heads": 8, "seq_q": 1}
        return cls(batch=batch, seq_k=cache_len, d_head=d_head, decode=True, **usual | options)

    @classmethod
    def step(
        cls, sequences: Iterable[tuple[int, int]], d_head: int = 128, **options: Any
    ) -> "Workload":
        """One step of a server: (queries, keys) for each sequence, causal, in pages of 16."""
        queries, keys = zip(*sequences, strict=True)
        usual: dict[str, Any] = {"causal": True, "page_size": 16, "seq_q": max(queries)}
        usual |= {"query_lengths": queries, "lengths": keys}
        return cls.decoding(len(keys), max(keys), d_head, **usual | options)

    @property
    def is_step(self) -> bool:
        return self.query_lengths is not None

    @property
    def is_latent(self) -> bool:
        """Whether the cache's values are the first columns of its keys."""
        return self.decode and (self.d_head, self.d_value) == (LATENT_TILE, HEAD_TILES[-1])

    @property
    def kv_dtype(self) -> DType:
        return DType.FP8 if self.fp8_cache else self.dtype

    @property
    def has_window(self) -> bool:
        return max(self.window) >= 0

    @property
    def value_width(self) -> int:
        return self.d_value or self.d_head

    @property
    def sequences(self) -> list[tuple[int, int]]:
        """(queries, keys) of each sequence in the batch."""
        return [(q, k) for count, q, k in self._sequences() for _ in range(count)]

    @property
    def matmul_flop(self) -> int:
        """The papers' count: matrix products only, over the query-key pairs that the mask keeps.

        As in the papers, a plain causal mask over equal lengths counts as exactly half.
        """
        if self.causal and self.window[0] < 0 and all(q == k for _, q, k in self._sequences()):
            twice_pairs = sum(count * q * k for count, q, k in self._sequences())
        else:
            twice_pairs = 2 * self.visible_pairs
        like_q, like_v = _MATMULS[self.pass_]
        return twice_pairs * self.heads * (like_q * self.d_head + like_v * self.value_width)

    @property
    def visible_pairs(self) -> int:
        """Query-key pairs that the mask keeps, for one head over the whole batch."""
        left, right = self.window[0], 0 if self.causal else self.window[1]
        total = 0
        for count, q, k in self._sequences():
            kept = _pairs_up_to(q, k, right) if right >= 0 else q * k
            too_old = _pairs_up_to(q, k, -left - 1) if left >= 0 else 0
            total += count * (kept - too_old)
        return total

    @property
    def bytes_moved(self) -> int:
        """The least memory traffic: Q, O and the visible part of K and V, each once."""
        left = self.window[0]
        q_and_o = (
            self.d_head * self.dtype.size_bytes + self.value_width * self.dtype.output.size_bytes
        )
        own_values = 0 if self.is_latent else self.value_width
        k_and_v = (self.d_head + own_values) * self.kv_dtype.size_bytes
        total = 0
        for count, q, k in self._sequences():
            visible_keys = min(k, q + left) if left >= 0 else k
            total += count * (q * self.heads * q_and_o + visible_keys * self.kv_heads * k_and_v)
        return _TRANSFERS[self.pass_] * total

    def _sequences(self) -> list[tuple[int, int, int]]:
        """(how many, queries, keys) for each shape of sequence in the batch."""
        if self.lengths is None:
            return [(self.batch, self.seq_q, self.seq_k)]
        pairs = zip(self.query_lengths or self.lengths, self.lengths, strict=True)
        return [(1, queries, keys) for queries, keys in pairs]

    def to_dict(self) -> dict[str, Any]:
        """The fields in a form that JSON can hold."""
        stored = {k: v for k, v in asdict(self).items() if v or k not in OPTIONAL_KEYS}
        return stored | {"dtype": self.dtype.name.lower(), "pass_": self.pass_.value}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Workload":
        """The inverse of `to_dict`. Raises `ValueError` for anything else."""
        try:
            converted: dict[str, Any] = {
                "dtype": DType.parse(str(data["dtype"])),
                "pass_": Pass(data["pass_"]),
                "window": tuple(data["window"]),
                "lengths": None if data["lengths"] is None else tuple(data["lengths"]),
            }
            if data.get("query_lengths") is not None:
                converted["query_lengths"] = tuple(data["query_lengths"])
            return cls(**{**data, **converted})
        except KeyError as error:
            raise ValueError(f"the workload lacks {error}") from None
        except TypeError as error:
            raise ValueError(f"not a workload: {error}") from None

    def __str__(self) -> str:
        if self.query_lengths and self.lengths:
            shape = f"{sum(self.query_lengths)} queries on {sum(self.lengths)} keys in {self.batch}"
        elif self.lengths is not None:
            shape = f"ragged, {sum(self.lengths)} tokens in {self.batch}"
        elif self.seq_q == self.seq_k:
            shape = f"{self.batch} x {self.seq_k}"
        else:
            shape = f"{self.batch} x {self.seq_q} on {self.seq_k}"
        notes = {
            f"d_value {self.d_value}": self.d_value is not None,
            f"{self.kv_heads} KV heads": self.kv_heads != self.heads,
            "causal": self.causal,
            f"window {self.window}": self.has_window,
            "decode": self.decode,
            "FP8 cache": self.fp8_cache,
            f"pages of {self.page_size}": self.page_size is not None,
            "backward": self.pass_ is Pass.BACKWARD,
            "forward and backward": self.pass_ is Pass.BOTH,
            "deterministic": self.deterministic,
            f"logit std {self.logit_std:g}": self.logit_std != 1,
        }
        head = [f"{self.dtype.name} d{self.d_head}", shape, f"{self.heads} heads"]
        text = ", ".join(head + [note for note, applies in notes.items() if applies])
        return f"{self.name}: {text}" if self.name else text


def _pairs_up_to(seq_q: int, seq_k: int, offset: int) -> int:
    """Pairs whose key is at most `offset` to the right of the bottom-right diagonal."""

    def staircase(rows: int) -> int:
        """1 + 2 + ... + rows, with no term above seq_k."""
        rising = max(0, min(rows, seq_k))
        return rising * (rising + 1) // 2 + max(0, rows - seq_k) * seq_k

    last_row = seq_k + offset
    return staircase(last_row) - staircase(last_row - seq_q)
