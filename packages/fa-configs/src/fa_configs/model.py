"""The FLOP, traffic and intensity model of unmasked self-attention, softmax included.

Papers count the two matrix products only; that count is `Workload.matmul_flop`.
"""

from fa_configs.enums import ELEMENT_BYTES


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def _tile_count(seq_len: int, tile: int) -> int:
    """A partial tile costs as much as a whole one."""
    if seq_len < 0 or tile <= 0:
        raise ValueError(f"cannot split a length of {seq_len} into tiles of {tile}")
    return ceil_div(seq_len, tile)


def kv_tile_flop(B_r: int, B_c: int, d_head: int) -> int:
    """One iteration: both products, the online softmax and the rescaling of the output."""
    return 4 * B_r * B_c * d_head + B_r * (4 * B_c + d_head + 4)


def calc_total_flop(
    n_samples: int, n_heads: int, seq_len: int, B_r: int, B_c: int, d_head: int
) -> int:
    """What the tiled algorithm executes."""
    main_loop = _tile_count(seq_len, B_c) * kv_tile_flop(B_r, B_c, d_head)
    normalisation = B_r * d_head
    return n_samples * n_heads * _tile_count(seq_len, B_r) * (main_loop + normalisation)


def calc_self_attn_flop(n_samples: int, n_heads: int, seq_len: int, d_head: int) -> int:
    """What untiled attention executes, so the same for every config."""
    return n_samples * n_heads * seq_len**2 * (4 * d_head + 6)


def gmem_transfer_size(B_r: int, B_c: int, d_head: int) -> int:
    """Bytes moved for `B_r` rows of Q and O and `B_c` rows of K and V."""
    return 2 * (B_r + B_c) * d_head * ELEMENT_BYTES


def arithmetic_intensity(B_r: int, B_c: int, kv_seq_len: int, d_head: int) -> float:
    """FLOPs per byte of one block, which reads all of K and V."""
    flop = kv_tile_flop(B_r, B_c, d_head) * _tile_count(kv_seq_len, B_c)
    return flop / gmem_transfer_size(B_r, kv_seq_len, d_head)
