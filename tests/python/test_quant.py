"""Quantised outputs from PyTorch, against its own conversions and matrix products."""

import pytest

import lathe

torch = pytest.importorskip("torch")

from torch.testing._internal import common_quantized as oracle  # noqa: E402

FP8 = torch.float8_e4m3fn


def normed(device, *shape, dtype=torch.bfloat16, **options):
    x, weight = (torch.randn(size, device=device, dtype=dtype) for size in (shape, shape[-1]))
    return lathe.rms_norm(x, weight, out=True, **options)


def assert_same_bits(got, expected):
    assert (got.shape, got.element_size()) == (expected.shape, expected.element_size())
    assert torch.equal(*(t.contiguous().flatten().view(torch.uint8) for t in (got, expected)))


def divided(values, divisor):
    """On a GPU, PyTorch would multiply by the reciprocal of a plain number."""
    return values / torch.as_tensor(divisor, dtype=torch.float32, device=values.device)


def groups_of(y, size):
    groups = y.float().unflatten(-1, (-1, size))
    return groups, groups.abs().amax(-1, keepdim=True)


def to_fp8(groups, scales):
    return (groups / scales).clamp(-448, 448).to(FP8).flatten(-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("quant", "size"), [("fp8_group", 128), ("fp8_token", 640)])
def test_fp8_is_pytorchs(device, dtype, quant, size):
    codes, scales, y = normed(device, 3, 43, 640, dtype=dtype, quant=quant)
    groups, largest = groups_of(y, size)
    expected = divided(largest, 448)
    assert_same_bits(scales, expected[..., 0])
    assert_same_bits(codes, to_fp8(groups, expected))
    assert codes.dtype == FP8


def test_a_given_scale_clamps(device):
    scale = torch.tensor(0.003, device=device)
    codes, scales, y = normed(device, 9, 640, quant="fp8_tensor", given_scale=scale)
    assert_same_bits(codes, to_fp8(groups_of(y, 640)[0], scale))
    assert scales is scale and codes.float().max() == 448


def test_int8_is_pytorchs(device):
    codes, scales, y = normed(device, 129, 640, quant="int8_token")
    assert_same_bits(scales, divided(y.float().abs().amax(-1, keepdim=True), 127))
    assert torch.equal(codes, (y / scales).round().to(torch.int8))


@pytest.mark.parametrize("tokens", [1, 129])
def test_mxfp8_and_its_swizzle_are_pytorchs(device, tokens):
    codes, scales, y = normed(device, tokens, 672, quant="mxfp8", scale_layout="swizzled")
    expected_scales, expected = oracle.to_mxfp(y)
    assert_same_bits(codes, expected)
    assert_same_bits(scales.flatten(), oracle.to_blocked(expected_scales.view(torch.uint8)))


def test_nvfp4_is_pytorchs(device):
    given = torch.tensor([448 * 6 / 11], device=device)
    codes, scales, y = normed(
        device, 131, 656, quant="nvfp4", given_scale=given, scale_layout="swizzled"
    )
    groups, largest = groups_of(y, 16)
    stored = divided(given * largest, 6).clamp(max=448).to(FP8)
    nibbles = oracle._f32_to_floatx_unpacked((groups / (stored.float() / given)).flatten(1), 2, 1)
    assert_same_bits(codes, nibbles[:, ::2] | nibbles[:, 1::2] << 4)
    assert_same_bits(scales.flatten(), oracle.to_blocked(stored[..., 0].view(torch.uint8)))


def test_deepgemms_two_layouts(device):
    options = {"quant": "fp8_group", "power_of_two": True, "max_floor": 1e-4}
    torch.manual_seed(1)
    codes, scales, y = normed(device, 5, 640, scale_layout="columns", **options)
    groups, largest = groups_of(y, 128)
    exponents = (largest.double() / 448).log2().ceil()
    assert torch.equal(scales, exponents.exp2().float()[..., 0]) and scales.stride() == (1, 8)
    assert_same_bits(codes, to_fp8(groups, scales[..., None]))
    torch.manual_seed(1)
    packed = normed(device, 5, 640, scale_layout="packed", **options).scales
    assert (packed.dtype, packed.stride()) == (torch.int32, (1, 8))
    expected = torch.nn.functional.pad(exponents[..., 0] + 127, (0, 3)).to(torch.uint8)
    assert torch.equal(packed.contiguous().view(torch.uint8), expected)


def test_pytorchs_own_narrow_dtypes_may_be_given(device):
    scales = torch.empty(4, 2, device=device, dtype=torch.float8_e8m0fnu)
    result = normed(device, 4, 64, quant="mxfp8", scales=scales)
    assert result.scales is scales
    assert_same_bits(scales, oracle.to_mxfp(result.out)[0])
    codes = torch.empty(4, 32, device=device, dtype=torch.float4_e2m1fn_x2)
    given = torch.ones(1, device=device)
    assert normed(device, 4, 64, quant="nvfp4", given_scale=given, codes=codes).codes is codes


def test_the_result_is_optional_and_the_sum_is_as_ever(device):
    x, residual = torch.randn(2, 4, 256, device=device, dtype=torch.float16)
    y, total = lathe.layer_norm(x, residual=residual)
    result, same_total = lathe.layer_norm(x, residual=residual, quant="fp8_group")
    assert result.out is None and torch.equal(total, same_total)
    assert_same_bits(result.codes, to_fp8(groups_of(y, 128)[0], result.scales[..., None]))
    assert lathe.rms_norm(x[:0], quant="mxfp8", scale_layout="swizzled").scales.shape == (0, 8)


def test_a_gated_norms_heads_share_a_tokens_scale(device):
    gate = torch.randn(5, 6, 128, device=device, dtype=torch.bfloat16)
    codes, scales, y = normed(device, 5, 6, 128, gate=gate, quant="fp8_token", quant_axes=2)
    groups, largest = groups_of(y.flatten(1), 768)
    assert_same_bits(scales, divided(largest, 448)[..., 0])
    assert_same_bits(codes, to_fp8(groups, scales[..., None]))


def test_mhc_quantises_the_layers_input(device):
    residual = torch.randn(9, 4, 256, device=device, dtype=torch.bfloat16)
    site = [torch.randn(shape, device=device) / 8 for shape in ((24, 1024), 24, 3)]
    post, comb, y = lathe.mhc_pre(residual, *site)
    same_post, same_comb, (codes, scales, _) = lathe.mhc_pre(residual, *site, quant="fp8_group")
    assert torch.equal(post, same_post) and torch.equal(comb, same_comb)
    groups, largest = groups_of(y, 128)
    assert_same_bits(scales, divided(largest, 448)[..., 0])
    assert_same_bits(codes, to_fp8(groups, scales[..., None]))


@pytest.mark.parametrize("layout", ["rows", "packed", "swizzled"])
def test_one_compiled_graph_serves_any_token_count(device, layout):
    def run(x):
        return lathe.rms_norm(x, quant="mxfp8", scale_layout=layout)[:2]

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (5, 7, 130):
        x = torch.randn(tokens, 160, device=device, dtype=torch.bfloat16)
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 5 else "default"):
            for got, expected in zip(compiled(x), run(x), strict=True):
                assert_same_bits(got, expected)
                assert got.stride() == expected.stride()


def test_only_the_16_bit_result_has_a_gradient(device):
    x = torch.randn(4, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    result = lathe.rms_norm(x, quant="fp8_token", out=True)
    (expected,) = torch.autograd.grad(lathe.rms_norm(x)[:, 0].sum(), x)
    assert torch.equal(
        torch.autograd.grad(result.out[:, 0].sum(), x, retain_graph=True)[0], expected
    )
    with pytest.raises(lathe.ArgumentError, match="codes and scales have no gradient"):
        (result.codes.float() * result.scales).sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "fp8_group"}, "multiple of 128, got 96"),
        ({"quant": "fp8"}, "quant must be one of"),
        ({"quant": "nvfp4"}, "given_scale is required"),
        ({"quant": "mxfp8", "power_of_two": True}, "power_of_two does not go with quant mxfp8"),
        ({"scale_layout": "packed"}, "scale_layout does not go with quant none"),
    ],
)
def test_bad_options_are_refused(device, options, message):
    with pytest.raises(lathe.ArgumentError, match=message):
        lathe.rms_norm(torch.ones(2, 96, device=device, dtype=torch.bfloat16), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["fp8_tensor", "fp8_token", "fp8_group", "int8_token"])
def test_a_matrix_product_reads_the_codes(quant):
    options = {
        "fp8_tensor": {"given_scale": torch.tensor(0.04, device="cuda")},
        "fp8_group": {"scale_layout": "columns"},
    }
    torch.manual_seed(0)
    codes, scales, y = normed("cuda", 256, 1024, quant=quant, **options.get(quant, {}))
    weights = (8 * torch.randn(512, 1024, device="cuda")).to(codes.dtype).T
    if quant == "int8_token":
        product = torch._int_mm(codes, weights) * scales
    else:
        shape = {"fp8_tensor": (), "fp8_token": (512, 1), "fp8_group": (4, 8)}[quant]
        ones = torch.ones(shape, device="cuda").t()
        product = torch._scaled_mm(codes, weights, scales, ones, out_dtype=torch.bfloat16)
    each = scales if quant != "fp8_group" else scales.repeat_interleave(128, 1)
    for values, tolerance in ((codes.double() * each, 0.003), (y.double(), 0.03)):
        expected = values @ weights.double()
        assert (product - expected).norm() < tolerance * expected.norm()
