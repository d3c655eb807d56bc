"""mHC from PyTorch, against transformers' DeepSeek-V4 and float64."""

from types import SimpleNamespace

import pytest

import lathe

torch = pytest.importorskip("torch")

import lathe.torch_ops  # noqa: E402
from bench.mhc import draw, exact_boundary  # noqa: E402

SITE = ("fn", "base", "scale")
MIXED = ("residual", "x", "post", "comb")


def assert_gates(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=1e-4, atol=1e-4)


def assert_rounded(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "hidden",
    [136, *(pytest.param(h, marks=pytest.mark.gpu) for h in (2048, 4096, 4104, 5120, 7168))],
)
@torch.no_grad()
def test_all_four_agree_with_transformers_and_float64(device, hidden):
    model = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = SimpleNamespace(
        hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=1e-6, hidden_size=hidden
    )
    connection, head = model.DeepseekV4HyperConnection(config), model.DeepseekV4HyperHead(config)
    edges = (1, 2, 3, 32, 33, 128, 129, 256, 257, 1024, 1025, 5000)
    for tokens in edges if device == "cuda" else (2, 19):
        inputs = draw(tokens, hidden, torch.bfloat16, device)
        residual, x, post, comb = (inputs[name][None] for name in MIXED)
        fn, base, scale = site = [inputs[name] for name in SITE]
        connection.fn.data, connection.base.data, connection.scale.data = site
        head.hc_fn.data, head.hc_base.data, head.hc_scale.data = last = fn[:4], base[:4], scale[:1]

        streams = lathe.mhc_post(residual, x, post, comb)
        assert_rounded(streams, post[..., None] * x[..., None, :] + comb.mT @ residual.float())
        theirs = connection(streams.float())
        fused = lathe.mhc_fused(residual, x, post, comb, *site)
        assert torch.equal(fused[0], streams)
        for ours in (fused[1:], lathe.mhc_pre(streams, *site)):
            assert_gates(ours[0], theirs[0])
            assert_gates(ours[1], theirs[1])
            assert_rounded(ours[2], theirs[2])
        assert_rounded(lathe.mhc_head(streams, *last), head(streams.float()))

        for got, exact in zip(lathe.mhc_fused(**inputs), exact_boundary(inputs), strict=True):
            # For bf16 that is one rounding, since the reference is rounded too.
            assert (got - exact).norm() / exact.norm() < (
                2**-8 if got.element_size() == 2 else 1e-3
            )


def test_outputs_may_be_given_and_may_be_the_inputs(device):
    inputs = draw(5, 136, torch.float16, device)
    expected = lathe.mhc_fused(**inputs)
    places = {"residual_out": "residual", "post_out": "post", "comb_out": "comb", "out": "x"}
    got = lathe.mhc_fused(**inputs, **{out: inputs[name] for out, name in places.items()})
    for ours, theirs, name in zip(got, expected, places.values(), strict=True):
        assert ours is inputs[name] and torch.equal(ours, theirs)


def test_it_compiles_without_a_break(device):
    inputs = draw(5, 136, torch.bfloat16, device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lathe.mhc_fused, fullgraph=True, backend=backend)
    assert all(map(torch.equal, compiled(**inputs), lathe.mhc_fused(**inputs)))


def test_no_tokens_and_bad_arguments(device):
    assert [x.shape for x in lathe.mhc_fused(**draw(0, 136, torch.bfloat16, device))] == [
        (0, 4, 136), (0, 4), (0, 4, 4), (0, 136)
    ]  # fmt: skip
    inputs = draw(3, 136, torch.bfloat16, device)
    for change, message in [
        ({"base": inputs["base"].bfloat16()}, "base must have the dtype fp32"),
        ({"residual": inputs["x"][0]}, "residual must have the axes"),
        ({"sinkhorn_iters": 0}, "must not be 0"),
        ({"fn": inputs["fn"].clone().requires_grad_(), "out": inputs["x"]}, "under autograd"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=message):
            lathe.mhc_fused(**inputs | change)


@pytest.mark.parametrize("kind", [torch.clone, torch.nn.Parameter])
def test_only_a_call_that_runs_counts_as_a_write(device, kind):
    inputs = draw(3, 136, torch.bfloat16, device)
    out = torch.empty_like(inputs["x"])
    with torch.no_grad():
        inputs["residual"] = kind(inputs["residual"])
        with pytest.raises(lathe.ArgumentError):
            lathe.mhc_fused(**inputs, out=out, rms_eps=-1.0)
        assert out._version == 0
        lathe.mhc_fused(**inputs, out=out)
    assert out._version > 0
