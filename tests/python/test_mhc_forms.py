"""Other models' hyper-connections, against float64 and transformers."""

from types import SimpleNamespace

import pytest

import lathe

torch = pytest.importorskip("torch")

from bench.mhc import draw  # noqa: E402
from tests.python.test_mhc import MIXED, SITE, assert_gates, assert_rounded  # noqa: E402

HIDDEN = 136
PATHS = ["single=1,splits=1", "single=0,splits=2"]


def in_float64(streams, fn, base, scale, eps_outside=False, eps=1e-6):
    """Returns pre, post and comb."""
    flat, n = streams.double().flatten(1), streams.shape[1]
    mean = flat.square().mean(1, True)
    z = flat @ fn.double().T / (mean.sqrt() + eps if eps_outside else (mean + eps).sqrt())
    logits = z * scale.double()[(torch.arange(len(fn), device=z.device) // n).clamp(max=2)] + base
    pre, post = logits[:, :n].sigmoid() + 1e-6, 2 * logits[:, n : 2 * n].sigmoid()
    comb = logits[:, 2 * n :].unflatten(1, (-1, n)).softmax(-1) + 1e-6
    for axis in [1, *[2, 1] * 19]:
        comb = comb / (comb.sum(axis, True) + 1e-6)
    return pre, post, comb


def collapsed(streams, pre, weight=None):
    u = (pre.double()[..., None] * streams.double()).sum(1)
    if weight is None:
        return u
    rounded = u.to(streams.dtype).double()
    return torch.nn.functional.rms_norm(rounded, weight.shape, weight.double(), 1e-6)


@pytest.mark.parametrize("config", PATHS)
def test_shifted_sites_hand_their_pre_on(device, config):
    inputs = draw(11, HIDDEN, torch.bfloat16, device)
    streams, site, weight = inputs["residual"], [inputs[name] for name in SITE], inputs["weight"]
    first, second = torch.full((2, 11, 4), torch.nan, device=device)
    shifted = {"pre_form": "shifted", "config": config}

    post, comb, u = lathe.mhc_pre(streams, *site, pre_out=first, **shifted)
    assert torch.equal(u, streams[:, 0])
    assert_gates(first, in_float64(streams, *site)[0])

    streams, *gates, u = lathe.mhc_fused(
        streams, inputs["x"], post, comb, *site, weight, pre=first, pre_out=second, **shifted
    )
    assert_rounded(u, collapsed(streams, first, weight))
    for got, exact in zip([second, *gates], in_float64(streams, *site), strict=True):
        assert_gates(got, exact)


@pytest.mark.parametrize("hidden", [HIDDEN, 4096, 7176])
@pytest.mark.parametrize("count", [2, 4])
def test_heads_without_parameters(device, hidden, count):
    streams = torch.randn(3, count, hidden, device=device).half()
    pre, weight = torch.rand(3, count, device=device), torch.randn(hidden, device=device).half()
    mean = {"pre_form": "mean"}, torch.full_like(pre, 1 / count)
    for form, gates in [mean, ({"pre_form": "shifted", "pre": pre}, pre)]:
        for norm in (None, weight):
            room = torch.full((3, hidden + 8), torch.nan).to(streams)
            got = lathe.mhc_head(streams, weight=norm, out=room[:, :-8], **form)
            torch.testing.assert_close(
                got.double(), collapsed(streams, gates, norm), rtol=2e-3, atol=1e-4
            )
            assert room[:, -8:].isnan().all()


@pytest.mark.parametrize("config", PATHS)
def test_the_transposed_comb_is_not_that_of_reordered_rows(device, config):
    inputs = draw(9, HIDDEN, torch.bfloat16, device)
    site = [inputs[name] for name in ("residual", *SITE)]
    post, comb, u = lathe.mhc_pre(*site, config=config)
    got = lathe.mhc_pre(*site, comb_form="transposed", config=config)
    assert all(map(torch.equal, got, (post, comb.mT, u))) and not torch.equal(comb, comb.mT)


@pytest.mark.parametrize("config", PATHS)
def test_eps_outside_the_root(device, config):
    inputs = draw(5, HIDDEN, torch.bfloat16, device)
    streams, site = inputs["residual"] * 1e-3, [inputs[name] for name in SITE]
    streams[2] = 0
    pre, *gates = in_float64(streams, *site, eps_outside=True)
    *got, u = lathe.mhc_pre(streams, *site, eps_outside=True, config=config)
    for ours, exact in zip(got, gates, strict=True):
        assert_gates(ours, exact)
    assert_rounded(1e3 * u.float(), 1e3 * collapsed(streams, pre))
    assert (gates[0] - in_float64(streams, *site)[1]).abs().max() > 1e-3


@pytest.mark.parametrize("config", PATHS)
@pytest.mark.parametrize("count", [2, 4])
@torch.no_grad()
def test_without_comb_it_is_hy4(device, config, count):
    model = pytest.importorskip("transformers.models.hy_v4.modeling_hy_v4")
    sizes = {"hc_mult": count, "hidden_size": HIDDEN}
    site = model.HYV4HyperConnection(
        SimpleNamespace(hc_eps=1e-2, hc_magnitude=2.0, rms_norm_eps=1e-5, **sizes)
    ).to(device)
    for parameter, deviation in [(site.fn, 0.05), (site.base, 2), (site.scale, 0.5)]:
        parameter.normal_(0, deviation)
    before, x = (torch.randn(1, 11, *n, HIDDEN, device=device).bfloat16() for n in ([count], []))
    post = torch.rand(1, 11, count, device=device)
    streams, new_post, comb, u = lathe.mhc_fused(
        before, x, post, None, site.fn, site.base, site.scale,
        comb_form="none", rms_eps=1e-5, pre_eps=1e-2, config=config,
    )  # fmt: skip
    assert_rounded(streams, before + post[..., None] * x[..., None, :])
    assert torch.equal(streams, lathe.mhc_post(before, x, post, None, comb_form="none"))
    their_post, their_u = site(streams.float())
    assert_gates(new_post, their_post)
    assert_rounded(u, their_u)
    assert comb is None


def test_forms_that_contradict_are_refused(device):
    inputs = draw(2, HIDDEN, torch.bfloat16, device)
    streams, site, pre = inputs["residual"], [inputs[name] for name in SITE], inputs["post"]
    mixed, shifted = [inputs[name] for name in MIXED], {"pre_form": "shifted"}
    for op, arguments, options, cause in [
        (lathe.mhc_pre, site, {"pre_form": "mean"}, "mhc_head alone"),
        (lathe.mhc_pre, site, {"pre": pre}, "need the pre_form shifted"),
        (lathe.mhc_pre, site, shifted, "pre_out"),
        (lathe.mhc_pre, site, shifted | {"pre": pre, "pre_out": pre}, "overlap"),
        (lathe.mhc_pre, site, {"comb_form": "none"}, "fn"),
        (lathe.mhc_post, mixed[1:], {"comb_form": "none"}, "comb does not go with"),
        (lathe.mhc_post, [*mixed[1:3], None], {}, "comb"),
        (lathe.mhc_head, site, {"pre_form": "mean"}, "fn does not go with"),
        (lathe.mhc_head, [], {}, "fn"),
        (lathe.mhc_head, [], {"pre_form": "mean", "eps_outside": True}, "eps_outside needs fn"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=cause):
            op(streams, *arguments, **options)
