"""The layouts and dtypes that models and engines bring, against PyTorch in float64."""

import json

import pytest

import lathe

torch = pytest.importorskip("torch")
F = torch.nn.functional

from bench.mhc import draw  # noqa: E402

VIEWS = {
    "attention": lambda new: new(3, 5, 4, 64).transpose(1, 2),
    "packed attention": lambda new: new(3, 7, 3, 4, 64)[:, :5, 1].transpose(1, 2),
    "misaligned attention": lambda new: new(3, 5, 4, 67)[..., 1:65].transpose(1, 2),
    "four row axes": lambda new: new(2, 3, 2, 3, 64).permute(3, 1, 0, 2, 4),
    "transposed": lambda new: new(64, 9).t(),
    "every other column": lambda new: new(9, 128)[:, ::2],
    "repeated": lambda new: new(9, 1).expand(9, 64),
}


def assert_close(got, exact, dtype):
    assert got.dtype == dtype and got.shape == exact.shape
    assert (got.double() - exact).norm() <= max(torch.finfo(dtype).eps, 1e-5) * exact.norm()


def exact(x):
    return x.detach().double().requires_grad_()


@pytest.fixture
def new(device):
    return lambda *shape: torch.randn(shape, device=device)


@pytest.mark.parametrize("view", VIEWS)
def test_a_norm_and_its_gradient_take_any_strides(new, view):
    x, weight = VIEWS[view](new), new(128)[::2]
    residual, dy = new(*x.shape), VIEWS[view](new)
    wide = exact(x), exact(weight)
    expected = F.rms_norm(wide[0] + residual, (64,), wide[1], 1e-6)
    assert_close(lathe.rms_norm(x, weight, residual=residual)[0], expected, torch.float32)

    expected = F.rms_norm(wide[0], (64,), wide[1], 1e-6)
    gradients = torch.autograd.grad(expected, wide, dy.double())
    rstd = x.new_full(x.shape[:-1], torch.nan)
    assert_close(lathe.rms_norm(x, weight, rstd=rstd), expected, torch.float32)
    assert_close(rstd, (wide[0].square().mean(-1) + 1e-6).rsqrt(), torch.float32)
    by_hand = lathe.rms_norm_backward(dy, x, rstd, weight)[:2]
    leaves = x.requires_grad_(), weight.requires_grad_()
    by_autograd = torch.autograd.grad(lathe.rms_norm(*leaves), leaves, dy)
    for got, wanted in zip([*by_hand, *by_autograd], 2 * gradients, strict=True):
        assert_close(got, wanted, torch.float32)


@pytest.mark.parametrize("heads", [(), (5,)])
def test_three_row_axes_need_no_copy_and_write_nothing_between_the_rows(new, heads):
    packed, weight = new(3, 7, 3, 4, 64), new(*heads, 64)
    expected = packed.double()
    x, wanted = (buffer[:, :5, 1].transpose(1, 2) for buffer in (packed, expected))
    wanted.copy_(F.rms_norm(wanted, (64,), None, 1e-6) * weight)
    assert lathe.rms_norm(x, weight, out=x) is x
    torch.testing.assert_close(packed, expected.float())


@pytest.mark.parametrize("view", ["attention", "transposed"])
def test_compiled_code_takes_any_strides_and_dtypes(new, view):
    def run(x):
        return lathe.rms_norm(x, out_dtype=torch.bfloat16)

    x = VIEWS[view](new)
    assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))


def test_an_output_that_the_kernels_cannot_write_is_named(new):
    with pytest.raises(lathe.ArgumentError, match="out must have the stride 1"):
        lathe.rms_norm(new(64, 9).t(), out=new(64, 9).t())


@pytest.mark.parametrize(
    ("dtype", "residual_dtype", "out_dtype"),
    [
        (torch.bfloat16, torch.float32, None),
        (torch.float16, torch.float16, torch.float32),
        (torch.float32, torch.float32, torch.bfloat16),
    ],
)
def test_the_residual_and_the_output_have_dtypes_of_their_own(
    new, dtype, residual_dtype, out_dtype
):
    leaves = new(6, 264).to(dtype), new(6, 264).to(residual_dtype), new(264)
    x, residual, weight = (leaf.requires_grad_() for leaf in leaves)
    results = lathe.rms_norm(x, weight, residual=residual, out_dtype=out_dtype)
    with torch.no_grad():
        eager = lathe.rms_norm(x, weight, residual=residual, out_dtype=out_dtype)
    assert all(map(torch.equal, results, eager))
    assert torch.equal(results[1], x + residual)
    total, wide_weight = exact(results[1]), exact(weight)
    expected = F.rms_norm(total, (264,), wide_weight, 1e-6)
    assert_close(results[0], expected, out_dtype or dtype)

    cotangents = [torch.randn_like(result) for result in results]
    dtotal, dweight = torch.autograd.grad(expected, (total, wide_weight), cotangents[0].double())
    wanted = (dtotal + cotangents[1], dtotal + cotangents[1], dweight)
    for leaf, got, gradient in zip(
        leaves, torch.autograd.grad(results, leaves, cotangents), wanted, strict=True
    ):
        assert_close(got, gradient, leaf.dtype)


def test_a_dtype_that_cannot_be_served_is_named(new):
    with pytest.raises(lathe.ArgumentError, match="out_dtype must be one of"):
        lathe.rms_norm(new(2, 8), out_dtype=torch.int8)
    with pytest.raises(lathe.ArgumentError, match="out must be in fp64 if x is, and only then"):
        lathe.rms_norm(new(2, 8), out_dtype=torch.float64)


@pytest.mark.parametrize("width", [4, 7])
@pytest.mark.parametrize("out_is_channels_last", [False, True])
def test_the_convolution_takes_conv1d_s_own_layout(new, width, out_is_channels_last):
    x, weight = new(3, 10, 45).bfloat16(), new(10, width).bfloat16()
    expected = F.conv1d(F.pad(x.double(), (width - 1, 0)), weight.double()[:, None], groups=10)
    out = x.new_full((3, 45, 10), torch.nan) if out_is_channels_last else None
    got = lathe.causal_conv1d(x.mT, weight, out=out).mT
    assert got.is_contiguous() != out_is_channels_last
    assert_close(got, expected, torch.bfloat16)
    assert torch.equal(got, lathe.causal_conv1d(x.mT.contiguous(), weight).mT)


def test_only_channels_first_change_the_layout_of_a_convolution_s_result(new):
    compiled = torch.compile(lathe.causal_conv1d, fullgraph=True, backend="aot_eager")
    for run in (lathe.causal_conv1d, compiled):
        assert run(new(3, 16, 9).mT, new(16, 4)).mT.is_contiguous()
        assert run(new(9, 3, 16).transpose(0, 1), new(16, 4)).is_contiguous()


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mhc_takes_a_column_of_post_gates_and_a_16_bit_fn(device, tokens, dtype):
    inputs = draw(tokens, 136, torch.bfloat16, device)
    fn = inputs["fn"].to(dtype)
    streams, post, comb, u = lathe.mhc_fused(**inputs | {"fn": fn.float()})
    got = lathe.mhc_fused(**inputs | {"fn": fn, "post": inputs["post"][..., None]})
    assert all(map(torch.equal, got, (streams, post[..., None], comb, u)))


def test_top_k_is_batch_invariant_even_where_it_is_tuned(new, tmp_path):
    logits = 3 * new(9, 20000)
    alone = lathe.log_softmax_topk(logits[4:5], 5, batch_invariant=True)
    problem = {"op": "log_softmax_topk", "vocabulary": 20000, "dtype": "fp32", "k": 5, "rows": 9}
    target = lathe.explain(plan_only=True, **problem)["target"]
    entry = {"target": target, "problem": problem, "config": "runs=4"}
    (tmp_path / "tuning.json").write_text(json.dumps({"version": 2, "entries": [entry]}))
    try:
        lathe.configure(tuning=tmp_path / "tuning.json")
        for invariant, origin in ((False, "tuned"), (True, "rule")):
            assert (
                lathe.explain(plan_only=True, batch_invariant=invariant, **problem)["origin"]
                == origin
            )
        together = lathe.log_softmax_topk(logits, 5, batch_invariant=True)
    finally:
        lathe.configure()
    assert all(torch.equal(one[0], many[4]) for one, many in zip(alone, together, strict=True))


def test_the_limits_of_wide_beams_are_named():
    problem = {"dtype": "bf16", "beams": 1024, "plan_only": True}
    with pytest.raises(lathe.ArgumentError, match="vocabulary's size may be up to 4194304"):
        lathe.explain("beam_step", vocabulary=(1 << 22) + 1, target="sm_90", **problem)
    with pytest.raises(lathe.Error, match=r"1024 beams need .* shared memory"):
        lathe.explain("beam_step", vocabulary=4096, target="sm_89", **problem)
    for target, beams in (("sm_80", 1024), ("sm_89", 512)):
        assert lathe.explain(
            "beam_step", vocabulary=1 << 22, target=target, **problem | {"beams": beams}
        )
