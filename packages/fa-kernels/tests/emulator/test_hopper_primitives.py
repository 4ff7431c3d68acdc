"""Each primitive that Hopper added, against PyTorch. On a GPU, against its twin as well."""

import itertools
import math

import pytest
import torch

from fa_kernels.compiler.compile import compile_kernel

THREADS = 256
ELEMENTS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def swizzled(image, span):
    """Each 128 bytes of the image swap their 16-byte chunks by XOR with their own number."""
    chunks = image.contiguous().view(-1, 16 // image.element_size())
    index = torch.arange(len(chunks))
    return chunks[index ^ (index // 8 % max(span // 16, 1))].flatten()


@pytest.mark.parametrize("name", ["hopper", "wgmma"])
def test_the_cases_compile_for_a_gpu(kernel_source, name):
    assert f"test_{name}".encode() in compile_kernel(kernel_source(name), "sm_90a").cubin


def test_one_lane_is_elected(hopper_target, run):
    (out,) = run(hopper_target, "hopper.election", torch.zeros(8, 32, dtype=torch.int32))
    assert out.sum(1).tolist() == [1] * 8


def test_matrix_stores(hopper_target, run):
    registers = torch.arange(256, dtype=torch.int16).view(8, 4, 4, 2)  # row, pair, matrix, element
    _, out = run(hopper_target, "hopper.matrix_stores", registers, torch.zeros(4, 8, 8).short())
    assert torch.equal(out, registers.permute(2, 0, 1, 3).flatten(2))


def test_mbarrier_phases(hopper_target, run):
    values = torch.tensor([1, 20, 300, 4000, 50000], dtype=torch.int32)
    _, out = run(hopper_target, "hopper.phases", values, torch.ones(THREADS, dtype=torch.int32))
    assert out.tolist() == [0] * 128 + [54321] * 128


def test_wide_sums_in_global_memory(hopper_target, run):
    (out,) = run(hopper_target, "hopper.wide_global_sums", torch.ones(32, 4), blocks=5)
    assert torch.equal(out[:, 0], 1.0 + 5 * torch.arange(THREADS).view(8, 32).sum(0))
    assert out[:, 1:].tolist() == [[41, 81, 121]] * 32


def test_bulk_loads_and_sums(hopper_target, run, whole_numbers):
    a, b = whole_numbers(2, 200, dtype=torch.float32)
    _, out = run(hopper_target, "hopper.bulk_sums", a, b, numbers=[4 * 132], blocks=5)
    assert torch.equal(out, b + 5 * a * (torch.arange(200) < 132))


def test_a_bulk_multicast_fills_both_blocks(hopper_target, run, whole_numbers):
    a, b = whole_numbers(132, dtype=torch.float32), whole_numbers(2, 132, dtype=torch.float32)
    options = {"numbers": [4 * 132], "blocks": 2, "cluster_size": 2}
    _, out = run(hopper_target, "hopper.run_multicast", a, b, **options)
    assert torch.equal(out, a.expand(2, -1))


def test_bulk_stores_have_landed_after_their_wait(hopper_target, run, whole_numbers):
    rows, landed = whole_numbers(4, 32, dtype=torch.float32), torch.zeros(1).int()
    landed, out = run(hopper_target, "hopper.bulk_relay", landed, rows, numbers=[128], blocks=3)
    assert landed.item() == 3 and torch.equal(out, rows[:1].expand(4, -1))


def test_partners_exchange_words(hopper_target, run):
    words, out = torch.arange(10, 16).int(), torch.zeros(6, 4).int()
    _, out = run(hopper_target, "hopper.exchange", words, out, blocks=6, cluster_size=2)
    assert out.tolist() == [[10 + (block ^ 1), 2, block % 2, block % 2] for block in range(6)]


BOXES = [  # the element, the swizzle, and the box's columns and rows
    ("bf16", 128, (64, 16)),
    ("fp32", 128, (32, 8)),
    ("fp16", 64, (32, 16)),
    ("fp16", 32, (16, 16)),
    ("fp16", 0, (24, 3)),
    ("fp32", 0, (48, 5)),
]
DIMS = (72, 19)
INSIDE, PAST_THE_END, BEFORE_THE_START = (8, 1), (56, 17), (-8, -2)


def box_problem(row_map, element, swizzle, box, corner):
    """A tensor, its map, and for each element of the box its flat index in the tensor, or -1."""
    index = torch.arange(math.prod(DIMS)).view(DIMS[::-1])
    tensor = (index % 251 + 1).to(ELEMENTS[element])
    spec = row_map(0, element, DIMS, DIMS[0] * tensor.element_size(), box, swizzle)
    for axis, (start, size) in enumerate(zip(corner[::-1], box[::-1], strict=True)):
        margin = torch.full_like(index.narrow(axis, 0, 1), -1).repeat_interleave(size, axis)
        index = torch.cat([margin, index, margin], axis).narrow(axis, size + start, size)
    numbers = [*corner, index.numel() * tensor.element_size()]
    return tensor, spec, index.flatten(), numbers


@pytest.mark.parametrize("corner", [INSIDE, PAST_THE_END, BEFORE_THE_START], ids=str)
@pytest.mark.parametrize(("element", "swizzle", "box"), BOXES, ids=str)
def test_tma_loads_fill_with_zeros(hopper_target, run, row_map, element, swizzle, box, corner):
    tensor, spec, index, numbers = box_problem(row_map, element, swizzle, box, corner)
    image = torch.ones(len(index), dtype=tensor.dtype)
    _, image = run(hopper_target, "hopper.box_load", tensor, image, numbers=numbers, load_map=spec)
    assert torch.equal(image, swizzled(tensor.flatten()[index] * (index >= 0), swizzle))


@pytest.mark.parametrize("corner", [INSIDE, PAST_THE_END], ids=str)
def test_a_multicast_fills_both_blocks(hopper_target, run, row_map, corner):
    tensor, spec, index, numbers = box_problem(row_map, *BOXES[0], corner)
    images = torch.ones(2, len(index), dtype=tensor.dtype)
    options = {"numbers": numbers, "load_map": spec, "blocks": 2, "cluster_size": 2}
    _, images = run(hopper_target, "hopper.box_multicast", tensor, images, **options)
    image = swizzled(tensor.flatten()[index] * (index >= 0), 128)
    assert torch.equal(images, image.expand(2, -1))


@pytest.mark.parametrize("corner", [INSIDE, PAST_THE_END], ids=str)
@pytest.mark.parametrize(("element", "swizzle", "box"), BOXES, ids=str)
def test_tma_stores_are_clipped(hopper_target, run, row_map, element, swizzle, box, corner):
    tensor, spec, index, numbers = box_problem(row_map, element, swizzle, box, corner)
    values = -(torch.arange(len(index)) % 241).to(tensor.dtype)
    image = swizzled(values, swizzle)
    out, _ = run(hopper_target, "hopper.box_store", tensor, image, numbers=numbers, store_map=spec)
    tensor.view(-1)[index[index >= 0]] = values[index >= 0]
    assert torch.equal(out, tensor)


def test_a_stride_of_zero_repeats_a_row(hopper_target, run, row_map):
    row, image = torch.arange(64).half(), torch.zeros(8, 64).half()
    spec = row_map(0, "fp16", (64, 6), 0, (64, 8), 0)
    numbers = [0, 0, 1024]
    _, image = run(hopper_target, "hopper.box_load", row, image, numbers=numbers, load_map=spec)
    assert torch.equal(image, row * (torch.arange(8) < 6)[:, None])


@pytest.mark.parametrize(
    ("batch", "head", "first", "count", "to_first", "to_count"),
    [
        (0, 0, 0, 16, 0, 16),
        (0, 0, 0, 1, 3, 16),
        (1, 2, 30, 7, 21, 16),
        (1, 2, 5, 16, 34, 3),
        (1, 1, 9, 0, 2, 16),
        (0, 1, 48, -11, 2, 16),
        (0, 1, 4, 99, 37, 0),
    ],
)
def test_a_row_map_stops_a_copy_at_any_row(
    hopper_target, run, row_map, whole_numbers, batch, head, first, count, to_first, to_count
):
    source = whole_numbers(2, 37, 3, 72, dtype=torch.bfloat16)
    expected = torch.full_like(source, 100)
    numbers = [batch, head, first, count, to_first, to_count]
    batch_bytes, row_bytes, head_bytes, _ = (2 * stride for stride in source.stride())
    layout = ("bf16", (72, 16), row_bytes, (64, 16), 128, batch_bytes, head_bytes)
    maps = {"load_map": row_map(0, *layout), "store_map": row_map(1, *layout)}
    _, out = run(hopper_target, "hopper.row_runs", source, expected, numbers=numbers, **maps)
    for row in range(to_count):
        expected[batch, to_first + row, head] = (
            source[batch, first + row, head] if row < count else 0
        )
    assert torch.equal(out, expected)


def place_operand(image, start, matrix, transposed, span):
    """Write `matrix` (size x 16) into the image, and return the two words of its descriptor.

    The layouts are those of the PTX manual. They leave gaps, so that no two offsets are alike.
    """
    index, k = torch.arange(len(matrix))[:, None], torch.arange(16)
    if span == 0:
        leading, stride = 128, 384
        inside = k % 8 * 16 + index % 8 * 2 if transposed else index % 8 * 16 + k % 8 * 2
        offsets = index // 8 * stride + k // 8 * leading + inside
    elif transposed:
        leading, stride = 32 * span, 16 * span
        offsets = 2 * index // span * leading + 2 * index % span + k // 8 * stride + k % 8 * span
    else:
        leading, stride = 16, 8 * span
        start += span - 32  # the last slice of a panel
        offsets = index // 8 * stride + index % 8 * span + 2 * k
    image[(start + offsets) // 2] = matrix
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[span]
    return start // 16 | leading // 16 << 16, stride // 16 | mode << 30


FORMS = {
    "registers_plain": torch.float16,
    "registers_transposed": torch.bfloat16,
    "plain_plain": torch.bfloat16,
    "plain_transposed": torch.float16,
    "transposed_plain": torch.float16,
    "transposed_transposed": torch.bfloat16,
}


@pytest.mark.parametrize(
    ("width", "span"), [*itertools.product([64, 80, 128, 256], [128]), (128, 64), (80, 32), (64, 0)]
)
@pytest.mark.parametrize("form", FORMS)
def test_wgmma(hopper_target, run, whole_numbers, form, width, span):
    dtype = FORMS[form]
    a, b = whole_numbers(64, 16, dtype=dtype), whole_numbers(width, 16, dtype=dtype)
    image = torch.full((24 * 1024,), math.nan, dtype=dtype)
    a_form, b_form = form.split("_")
    numbers = [
        *place_operand(image, 1024, a, a_form == "transposed", span),
        *place_operand(image, 10240, b, b_form == "transposed", span),
        width,
    ]
    image, c = swizzled(image, span), torch.zeros(64, width)
    *_, c = run(hopper_target, f"wgmma.{form}", a, image, c, numbers=numbers)
    assert torch.equal(c, 2 * a.float() @ b.float().T)
