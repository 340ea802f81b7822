"""Experts in block fp8 and MXFP4: exact decoding, the layer against its reference, and what the tolerance catches."""

import math

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.common import poisoned
from tiletune.compat.direct_launch import launcher_for
from tiletune.core.spaces.moe_tilings import Tiling, config_of
from tiletune.kernels.moe import fused_experts, fused_experts_torch, moe, moe_torch
from tiletune.kernels.moe.grouping import sort_slots
from tiletune.kernels.moe.quantised import launcher
from tiletune.kernels.moe.quantised.decoding import decode_lowered, in_decoded_order, scale_of
from tiletune.kernels.moe.quantised.fp8_sums import fp8_product
from tiletune.kernels.moe.quantised.reference import dequantise_fp8, dequantise_mxfp4, through_fp8
from tiletune.kernels.moe.request import checked_request
from tiletune.kernels.moe.tuning import MOE
from tiletune.kernels.moe.vector_launcher import launch_by_token
from tiletune.tuner.checking.outputs import find_difference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LOW = Tiling("scaled", 16, 64, 128, 4, 3)
WIDE = Tiling("scaled", 64, 256, 128, 8, 3, 2)
DEEP = Tiling("scaled", 32, 128, 256, 4, 3, 2)
NARROW = Tiling("scaled", 16, 32, 128, 2, 3, 2)
PERSISTENT = Tiling("scaled_persistent", 64, 128, 128, 4, 3)
VECTORS = Tiling("scaled_vectors", 1, 16, 128, 4, 1)
CODES = [sign * magnitude for sign in (1, -1) for magnitude in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]
POWERS = [math.ldexp(1, byte - 127) for byte in range(255)] + [math.nan]


def drawn(device, weights, **axes):
    torch.manual_seed(0)
    usual = {"tokens": 3, "hidden": 128, "width": 128, "experts": 2, "topk": 2, "dtype": "bfloat16"}
    shape = MOE.parse_shape(usual | axes | {"weights": weights})
    return shape, MOE.make_inputs(shape, device)[0]


def arguments_of(request):
    names = ("x", "w1", "w2", "topk_weights", "topk_ids", "weights", "w1_scale", "w2_scale")
    return {name: getattr(request, name) for name in names}


def assert_same_bits(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(each.where(~each.isnan(), 0).view(torch.int32) for each in (found, expected)))


@triton.jit
def _decode(words_ptr, exponents_ptr, out_ptr, scales_ptr, IN_FP16: tl.constexpr, ARCH: tl.constexpr):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 128)[None, :]
    exponents = tl.load(exponents_ptr + rows * 4 + tl.arange(0, 4)[None, :]).to(tl.int32)
    values = decode_lowered(tl.load(words_ptr + rows * 16 + tl.arange(0, 16)[None, :]), exponents, IN_FP16, ARCH)
    tl.store(out_ptr + rows * 128 + in_decoded_order(columns, 0)[0], values.to(tl.float32) * 32)
    tl.store(scales_ptr + rows * 4 + tl.arange(0, 4)[None, :], scale_of(exponents))


@pytest.mark.oldest_triton
@pytest.mark.parametrize(("in_fp16", "smallest"), [(False, 0), (True, 109)])
def test_mxfp4_is_decoded_exactly_for_every_code_and_every_scale_of_the_short_way(device, in_fp16, smallest):
    # Each block has one of the 256 scales, and all codes twice, in an order of its own.
    codes = torch.stack([torch.randperm(32, generator=torch.Generator().manual_seed(n)) % 16 for n in range(256)])
    exact = torch.tensor(CODES, dtype=torch.float64)[codes] * torch.tensor(POWERS, dtype=torch.float64)[:, None]
    expected = exact.float().to(device)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(device, torch.uint8).view(64, 64)
    exponents = torch.arange(256, device=device).to(torch.uint8).view(64, 4)
    out, scales = torch.empty_like(expected), torch.empty(256, device=device)
    _decode[(1,)](packed.view(torch.int32), exponents, out, scales, in_fp16, launcher_for(device).arch)
    assert_same_bits(out[smallest:134], expected[smallest:134])
    assert_same_bits(dequantise_mxfp4(packed, exponents), expected.view(64, 128))
    assert_same_bits(scales, torch.tensor(POWERS, device=device))


@triton.jit
def _multiply(first_ptr, second_ptr, out_ptr, ARCH: tl.constexpr):
    rows, columns = tl.arange(0, 256)[:, None], tl.arange(0, 32)[None, :]
    second = tl.load(second_ptr + tl.arange(0, 32)[:, None] * 32 + columns)
    tl.store(out_ptr + rows * 32 + columns, fp8_product(tl.load(first_ptr + rows * 32 + columns), second, ARCH))


def test_fp8_is_decoded_exactly_for_every_code(device):
    def value(code):
        exponent, mantissa = code >> 3 & 15, code & 7
        magnitude = math.ldexp(mantissa + 8 * (exponent > 0), max(exponent, 1) - 10)
        return math.nan if code & 127 == 127 else -magnitude if code > 127 else magnitude

    codes, out = torch.zeros(256, 32, dtype=torch.uint8, device=device), torch.empty(256, 32, device=device)
    codes[:, 0] = torch.arange(256)
    codes, identity = codes.view(torch.float8_e4m3fn), torch.eye(32, device=device).to(torch.float8_e4m3fn)
    _multiply[(1,)](codes, identity, out, launcher_for(device).arch)
    expected = torch.tensor([value(code) for code in range(256)], device=device)
    torch.testing.assert_close(out[:, 0], expected, atol=0, rtol=0, equal_nan=True)
    scaled = dequantise_fp8(codes, torch.tensor([[2.0], [8.0]], device=device), 128, 1)[:, 0]
    torch.testing.assert_close(scaled, expected * (2 + 6 * (torch.arange(256, device=device) > 127)), equal_nan=True)


def second_product_of_tiles(device, dtype, tiling, exponents, factor=1.0, zeros=slice(0)):
    """Of `factor` times the identity, with 256 rows of all codes; and what it should be."""
    _, request = drawn(device, "mxfp4", tokens=32, hidden=256, width=32, experts=1, topk=1, dtype=dtype)
    codes = (torch.arange(256, device=device)[:, None] + torch.arange(32, device=device)) % 16
    packed, exponents = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), exponents.to(device).byte()[:, None]
    packed[zeros] = 0
    request, order = request._replace(w2=packed[None], w2_scale=exponents[None]), sort_slots(*request[3:5], 1)
    found = launcher.launch_second(tiling, request, torch.eye(32).to(request.x) * factor, order)
    return found.T, (dequantise_mxfp4(packed, exponents) * factor).to(found.dtype)


@pytest.mark.parametrize(("largest", "tiling"), [(133, LOW), (134, NARROW), (252, WIDE), (255, LOW)])
def test_tiles_decode_every_scale_exactly_on_either_side_of_the_largest_of_the_short_way(device, largest, tiling):
    exponents = torch.arange(256)
    # Above 252 a weight is infinite, and its product with a zero is NaN.
    exponents = exponents.where(exponents <= min(largest, 252), largest)
    found, expected = second_product_of_tiles(device, "bfloat16", tiling, exponents)
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("byte", "power"), [(100, 14), (108, 10), (109, 8), (133, 0), (145, -14)])
def test_fp16_inputs_meet_weights_that_fp16_cannot_hold(device, byte, power):
    exponents = torch.full((256,), byte).index_fill(0, torch.arange(8), 0)
    found, expected = second_product_of_tiles(device, "float16", WIDE, exponents, 2.0**power, zeros=slice(8))
    assert torch.equal(found, expected) and expected.isfinite().all() and expected.count_nonzero() == 248 * 28


def second_product_of_vectors(device, weights, values, w2, w2_scale):
    """`values` has a row of 32 for each token, and the one expert has 256 rows."""
    _, request = drawn(device, weights, tokens=len(values), hidden=256, width=32, experts=1, topk=1, dtype="float32")
    picks = request.topk_ids, torch.ones_like(request.topk_weights), None
    request, out = request._replace(w2=w2[None], w2_scale=w2_scale[None]), torch.empty_like(request.x)
    launch_by_token(VECTORS._replace(n=256), request, values, (None, None), picks, out)
    return out


def test_vectors_decode_every_code_and_scale_exactly(device):
    exactly = {"atol": 0, "rtol": 0, "equal_nan": True}
    codes = (torch.arange(256, device=device)[:, None] + torch.arange(32, device=device)) % 16
    packed, exponents = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), torch.arange(256, device=device).byte()[:, None]
    found = second_product_of_vectors(device, "mxfp4", torch.eye(32, device=device), packed, exponents)
    torch.testing.assert_close(found.T, dequantise_mxfp4(packed, exponents), **exactly)

    stored = exponents.repeat(1, 32).view(torch.float8_e4m3fn)
    values, scales = torch.eye(32, device=device)[:1] * 448, torch.ones(8, 1, device=device)
    found = second_product_of_vectors(device, "fp8_block", values, stored, scales)
    torch.testing.assert_close(found[0], stored[:, 0].float() * 448, **exactly)


def test_each_half_of_the_rows_begins_a_block_of_its_own():
    found = dequantise_fp8(torch.ones(2 * 40, 33).to(torch.float8_e4m3fn), torch.arange(8.0).view(4, 2), 32, 2)
    assert found[[0, 31, 32, 39, 40, 71, 72, 79]][:, [31, 32]].flatten().tolist() == [
        value for block in (0, 2, 4, 6) for value in (block, block + 1) * 2
    ]


@pytest.mark.parametrize("power_of_two", [False, True])
def test_activations_are_quantised_by_token_and_run_with_the_references_bits(device, power_of_two):
    _, request = drawn(device, "fp8_block")
    x = torch.randn(5, 300, device=device) * torch.logspace(-12, 12, 5, device=device)[:, None]
    x[1], x[2, :4] = 0, torch.tensor([-896 * 1.5, 17 * 3, 19 * 3, 3 * 2.0**-10])
    values, length, scales = poisoned(launcher.prepare, x, request._replace(power_of_two_scales=power_of_two))
    found = values.float() * scales.T.repeat_interleave(128, 1)
    assert (length, found[:, 300:].any().item()) == (384, False)
    assert torch.equal(found[:, :300], through_fp8(x, 128, power_of_two))
    # Few bits put many quotients on or beside a tie, where a division that is nearly right rounds the other way.
    coarse = (torch.randn(64, 128, device=device) * 2).bfloat16()
    values, _, scales = launcher.prepare(coarse, request._replace(power_of_two_scales=power_of_two))
    assert torch.equal(values.float() * scales.T, through_fp8(coarse.float(), 128, power_of_two))
    # Ties go to the even neighbour.
    assert found[2, :4].tolist() == ([-1280, 52, 56, 0] if power_of_two else [-1344, 48, 60, 0])


FEW = {"tokens": 2, "activation": "gpt_oss"}
HALF = FEW | {"dtype": "float16"}
LAYERS = {
    "fp8-low": ("fp8_block", LOW, LOW, {"hidden": 256, "local_share": 0.5}, {}),
    "fp8-wide": ("fp8_block", WIDE, PERSISTENT, {"tokens": 70, "width": 256}, {"power_of_two_scales": True}),
    "fp8-block-64": ("fp8_block", WIDE, WIDE, {"width": 192, "dtype": "float16"}, {"weights_on_input": True}),
    "fp8-ragged": ("fp8_block", WIDE, LOW, {"hidden": 136, "width": 200, "dtype": "float32"}, {}),
    "fp8-paired": ("fp8_block", WIDE, LOW, {"hidden": 32, "width": 160, "activation": "gpt_oss"}, {}),
    "fp8-ungated": ("fp8_block", WIDE, LOW, {"width": 384, "activation": "relu2"}, {}),
    "fp8-vectors": ("fp8_block", VECTORS, VECTORS, {"tokens": 2, "hidden": 256, "topk": 3, "experts": 3}, {}),
    "fp8-vectors-ragged": ("fp8_block", VECTORS, LOW, {"tokens": 1, "hidden": 136, "width": 200}, {}),
    "fp8-wide-vectors": ("fp8_block", WIDE, VECTORS, {"tokens": 1, "width": 192}, {"power_of_two_scales": True}),
    "fp8-vectors-paired": ("fp8_block", VECTORS, VECTORS, FEW | {"hidden": 32, "width": 160}, {}),
    "mxfp4-vectors": ("mxfp4", VECTORS, VECTORS, HALF | {"hidden": 160, "width": 160, "local_share": 0.5}, {}),
    "mxfp4-vectors-low": ("mxfp4", VECTORS, LOW, {"tokens": 1, "width": 32, "dtype": "float16"}, {}),
    "mxfp4-low": ("mxfp4", LOW, DEEP, {"hidden": 160, "width": 96, "activation": "gpt_oss"}, {}),
    "mxfp4-wide": ("mxfp4", WIDE, WIDE, {"tokens": 70, "hidden": 96, "width": 160, "activation": "gpt_oss"}, {}),
    "mxfp4-halves": ("mxfp4", DEEP, LOW, {"hidden": 288, "width": 32, "dtype": "float16"}, {"scale": 0.5}),
    "mxfp4-narrow": ("mxfp4", NARROW, NARROW, {"tokens": 9, "hidden": 160, "width": 64}, {}),
    "mxfp4-half-runs": ("mxfp4", NARROW._replace(n=64), LOW, {"width": 160, "activation": "relu2"}, {}),
    "mxfp4-pointers": ("mxfp4", LOW, LOW, {"hidden": 64, "width": 64, "dtype": "float32"}, {}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.oldest_triton] * name.endswith("wide")) for name in LAYERS]
)
def test_the_layer_matches_its_reference(device, name):
    weights, up, down, axes, options = LAYERS[name]
    shape, request = drawn(device, weights, **axes)
    request = request._replace(**options)
    found, expected = poisoned(MOE.launch, config_of(up, down), request), MOE.reference(request)
    assert find_difference(found, expected, MOE.tolerance(shape)) is None
    # The tolerance allows for a value that is rounded the other way, which must be rare.
    assert (found.float() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("power", [70, -100])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_mxfp4_takes_inputs_of_any_size_that_its_scales_make_up_for(device, dtype, power):
    shape, request = drawn(device, "mxfp4", tokens=1, dtype=dtype)
    request = request._replace(x=request.x * 2.0**power, w1_scale=(request.w1_scale.int() - power).byte())
    assert find_difference(fused_experts(**arguments_of(request)), MOE.reference(request), MOE.tolerance(shape)) is None
    assert (MOE.default(shape)["up_kind"] == "scaled_vectors") == (dtype == "bfloat16")


def test_mxfp4_gives_what_its_dequantised_weights_give(device):
    _, request = drawn(device, "mxfp4", dtype="float32")
    plain = {
        name: torch.stack([dequantise_mxfp4(*each) for each in zip(stored, scales, strict=True)])
        for name, stored, scales in (("w1", request.w1, request.w1_scale), ("w2", request.w2, request.w2_scale))
    }
    unquantised = arguments_of(request) | plain | dict.fromkeys(("weights", "w1_scale", "w2_scale"))
    torch.testing.assert_close(fused_experts_torch(**arguments_of(request)), fused_experts_torch(**unquantised))


def swap_nibbles(packed):
    return (packed << 4) | (packed >> 4)


@pytest.mark.parametrize(
    ("weights", "field", "spoil"),
    [
        *(
            (weights, field, lambda scales, dimension=dimension: scales.roll(1, dimension))
            for weights in ("fp8_block", "mxfp4")
            for field in ("w1_scale", "w2_scale")
            for dimension in (1, 2)
        ),
        ("mxfp4", "w1", swap_nibbles),
        ("mxfp4", "w2", swap_nibbles),
        ("fp8_block", "w1_scale", lambda scales: scales * (torch.arange(8, device=scales.device) != 7)),
    ],
)
def test_the_tolerance_catches_a_wrong_scale_block_swapped_nibbles_and_a_dropped_run(device, weights, field, spoil):
    shape, request = drawn(device, weights, tokens=1, hidden=1024, width=256, experts=8, topk=8)
    spoilt = request._replace(**{field: spoil(getattr(request, field))})
    assert find_difference(MOE.reference(spoilt), MOE.reference(request), MOE.tolerance(shape)) is not None


def test_scales_in_one_byte_make_those_of_the_activations_powers_of_two(device):
    arguments = arguments_of(drawn(device, "fp8_block")[1])
    as_bytes = {name: arguments[name].to(torch.float8_e8m0fnu) for name in ("w1_scale", "w2_scale")}
    as_floats = arguments | {name: scales.float() for name, scales in as_bytes.items()}
    found = fused_experts(**arguments | as_bytes)
    assert torch.equal(found, fused_experts(**as_floats, power_of_two_scales=True))
    assert not torch.equal(found, fused_experts_torch(**as_floats))


def test_the_whole_layer_takes_a_checkpoints_tensors_under_torch_compile(device):
    shape, request = drawn(device, "mxfp4", hidden=64, width=32)
    w1, w2 = (each.unflatten(2, (-1, 16)) for each in (request.w1, request.w2))
    options = {"weights": "mxfp4", "w1_scale": request.w1_scale, "w2_scale": request.w2_scale}
    arguments = request.x, torch.randn(3, 2, device=device), w1, w2, 1
    found = torch.compile(moe, fullgraph=True, backend="aot_eager")(*arguments, **options)
    assert find_difference(found, moe_torch(*arguments, **options), MOE.tolerance(shape)) is None
    assert moe(request.x[:0], arguments[1][:0], w1.view(torch.int8), w2, 1, **options).shape == (0, 64)


def test_a_gradient_is_refused_and_not_left_out(device):
    arguments = arguments_of(drawn(device, "mxfp4", tokens=1, hidden=32, width=32)[1])
    result = fused_experts(**arguments | {"x": arguments["x"].requires_grad_()})
    with pytest.raises(NotImplementedError, match="mxfp4 weights have no gradient"):
        result.sum().backward()


@pytest.mark.parametrize(("arch", "is_refused"), [(0, True), (86, True), (89, False)])
def test_a_card_without_fp8_is_named_as_the_cause(device, monkeypatch, arch, is_refused):
    monkeypatch.setattr(launcher_for(device), "arch", arch)
    monkeypatch.setattr(launcher, "interpreting", lambda: False)
    assert launcher.lacking_hardware("mxfp4", device) is None
    assert ("compute capability 8.9" in (launcher.lacking_hardware("fp8_block", device) or "")) == is_refused
    if is_refused:
        with pytest.raises(ValueError, match="NVIDIA GPU that multiplies fp8"):
            fused_experts(**arguments_of(drawn(device, "fp8_block")[1]))


@pytest.mark.parametrize(
    ("weights", "name", "change", "message"),
    [
        ("fp8_block", "weights", lambda _: "fp8", "weights must be one of unquantised, fp8_block, mxfp4"),
        ("fp8_block", "weights", lambda _: None, 'need weights="fp8_block"'),
        ("fp8_block", "weights", lambda _: "mxfp4", "w1 has dtype torch.float8_e4m3fn; for mxfp4 use"),
        ("fp8_block", "w2_scale", lambda _: None, "fp8_block weights need w2_scale"),
        ("fp8_block", "w1_scale", lambda scales: scales.mT, r"the shapes \[2, 2, 1\] and \[2, 1, 1\], or those for"),
        ("fp8_block", "w1_scale", lambda scales: scales.half(), "w1_scale has dtype torch.float16"),
        ("fp8_block", "w2", lambda stored: stored.mT, "the rows of w2 must be contiguous"),
        ("mxfp4", "w1_scale", lambda scales: scales.float(), "w1_scale has dtype torch.float32"),
        ("mxfp4", "w1", lambda stored: stored[:, :, :56], r"w1 must be \[experts, rows, columns / 32, 16\]"),
        ("mxfp4", "w1", lambda stored: stored[:, :, :48], r"w1 must have shape \[2, 256, 64\]"),
        ("mxfp4", "w2", lambda stored: stored.new_empty(2, 128, 65)[:, :, :64], "a multiple of 4 bytes"),
    ],
)
def test_wrong_arguments_are_named(device, weights, name, change, message):
    arguments = arguments_of(drawn(device, weights)[1])
    with pytest.raises(ValueError, match=message):
        checked_request(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(("tokens", "runs"), [(8192, 1), (8400, 2)])
def test_prepared_fp8_rows_count_as_bytes_in_the_workspace(device, tokens, runs):
    """DeepSeek-V3 at 8 ranks needs 0.98 GiB for 8,192 tokens, and a second run would read its weights again."""
    sizes = {"topk_ids": torch.empty(tokens, 8, device="meta"), "w2": torch.empty(256, 7168, 256, device="meta")}
    assert len(drawn(device, "fp8_block")[1]._replace(**sizes).runs()) == runs


def test_mxfp4_refuses_a_hidden_size_that_ends_inside_a_block(device):
    arguments = arguments_of(drawn(device, "mxfp4", hidden=64)[1])
    cut = {name: arguments[name][:, :63] for name in ("x", "w2", "w2_scale")}
    with pytest.raises(ValueError, match="x has 63 columns, but mxfp4 weights need a multiple of 32"):
        fused_experts(**arguments | cut | {"w1_scale": arguments["w1_scale"][..., :1]})


@pytest.mark.parametrize("weights", ["fp8_block", "mxfp4"])
def test_every_shape_has_a_default_of_its_own_kind_and_others_to_try(weights):
    for dtype in ("bfloat16", "float32"):
        for tokens in (1, 64, 128, 256, 512, 1024, 8192):
            axes = {"tokens": tokens, "hidden": 2048, "width": 768, "experts": 128, "topk": 8, "dtype": dtype}
            configs = MOE.configs(MOE.parse_shape(axes | {"weights": weights}))
            assert len(configs) > 2
            assert not any(MOE.allows(config, MOE.parse_shape(axes)) for config in configs)
