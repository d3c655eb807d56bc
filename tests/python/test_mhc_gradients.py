"""mHC with any streams, and its gradients, against autograd in float64."""

import pytest

import lathe

torch = pytest.importorskip("torch")

from lathe._plain_mhc import plain_mhc  # noqa: E402
from tests.python.test_replay import distance  # noqa: E402

EPS = dict.fromkeys(("rms_eps", "pre_eps", "sinkhorn_eps", "norm_eps"), 1e-6)
OUTPUTS = {
    "mhc_pre": ("post_out", "comb_out", "out"),
    "mhc_post": ("residual_out",),
    "mhc_fused": ("residual_out", "post_out", "comb_out", "out"),
    "mhc_head": ("out",),
}


def draw(device, op, n=4, hidden=72, tokens=43, dtype=torch.bfloat16, norm=True, **forms):
    def normal(*shape):
        return torch.randn(*shape, device=device)

    given = {"residual": normal(tokens, n, hidden).to(dtype), **forms}
    has_comb = forms.get("comb_form") != "none"
    if op in ("mhc_post", "mhc_fused"):
        given |= {"x": normal(tokens, hidden).to(dtype), "post": 2 * normal(tokens, n).sigmoid()}
        given["comb"] = (2 * normal(tokens, n, n)).softmax(1) if has_comb else None
    if op == "mhc_post":
        return given
    scales = 1 if op == "mhc_head" else 2 + has_comb
    if op != "mhc_head" or "pre_form" not in forms:
        rows = n * (n + 2 if scales == 3 else scales)
        given |= {"fn": normal(rows, n * hidden) / (n * hidden) ** 0.5, "base": normal(rows)}
        given["scale"] = torch.tensor([0.7, 0.5, 1.1][:scales], device=device)
    if forms.get("pre_form") == "shifted":
        given["pre"] = normal(tokens, n).sigmoid()
    return given | ({"weight": (1 + normal(hidden) / 4).to(dtype)} if norm else {})


def forward(op, **given):
    extra = {}
    if given.get("pre_form") == "shifted" and op != "mhc_head":
        extra["pre_out"] = torch.full_like(given["pre"], torch.nan).detach()
    results = getattr(lathe, op)(**given, **extra)
    results = zip(OUTPUTS[op], results if isinstance(results, tuple) else [results], strict=True)
    return {name: result for name, result in results if result is not None} | extra


def check(op, given, tolerance=0.01):
    def leaves(convert):
        return {n: convert(x).requires_grad_() for n, x in given.items() if torch.is_tensor(x)}

    ours, wide = leaves(torch.clone), leaves(lambda x: x.double())
    got, exact = forward(op, **given | ours), plain_mhc(op, **EPS | given | wide)
    rounding = max(torch.finfo(given["residual"].dtype).eps, 1e-4)
    assert all(distance(got[name].detach(), exact[name].detach()) < rounding for name in got)
    cotangents = {name: torch.randn_like(result) for name, result in got.items()}
    for results in (got, exact):
        sum((results[name].double() * d).sum() for name, d in cotangents.items()).backward()
    errors = {name: distance(ours[name].grad, wide[name].grad) for name in ours}
    assert max(errors.values()) < tolerance, errors


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("mhc_pre", {}),
        ("mhc_pre", {"norm": False, "sinkhorn_iters": 60, "post_mult": 1.5}),
        ("mhc_post", {}),
        ("mhc_fused", {}),
        ("mhc_fused", {"hidden": 552, "tokens": 150, "dtype": torch.float16}),
        ("mhc_fused", {"pre_form": "shifted", "comb_form": "transposed", "n": 2}),
        ("mhc_fused", {"comb_form": "none", "eps_outside": True, "rms_eps": 0.3}),
        ("mhc_fused", {"hidden": 552, "tokens": 150, "n": 3, "norm": False}),
        ("mhc_head", {}),
        ("mhc_head", {"pre_form": "mean", "hidden": 264}),
        ("mhc_head", {"pre_form": "shifted"}),
        ("mhc_head", {"pre_form": "mean", "n": 5}),
        ("mhc_fused", {"n": 3, "dtype": torch.float32, "hidden": 520, "pre_form": "shifted"}),
        ("mhc_fused", {"n": 8}),
        *(
            pytest.param(
                op, {"n": n, "hidden": 1032, "tokens": 999, "dtype": dtype}, marks=pytest.mark.gpu
            )
            for op, n, dtype in [
                ("mhc_pre", 6, torch.float16),
                ("mhc_fused", 7, torch.bfloat16),
                ("mhc_head", 8, torch.float32),
                ("mhc_fused", 4, torch.float32),
            ]
        ),
        pytest.param("mhc_fused", {"hidden": 4096, "tokens": 4096}, marks=pytest.mark.gpu),
        pytest.param("mhc_fused", {"hidden": 72, "tokens": 70000, "n": 8}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_results_and_gradients(device, op, options):
    check(op, draw(device, op, **options))


@pytest.mark.parametrize(
    ("n", "hidden", "tokens", "forms"), [(8, 8, 9001, {"pre_form": "shifted"}), (4, 40, 23500, {})]
)
def test_more_tokens_than_the_workspace_holds_at_once(device, n, hidden, tokens, forms):
    sizes = {"streams": n, "hidden": hidden, "tokens": tokens, "dtype": "bf16"}
    plan = lathe.explain("mhc_fused_backward", plan_only=True, **sizes, **forms)
    assert sum("_sums" in kernel["name"] for kernel in plan["kernels"]) == 2
    given = draw(device, "mhc_fused", n, hidden, tokens, sinkhorn_iters=2, **forms)
    given["fn"] = given["fn"].bfloat16()
    check("mhc_fused", given)


@pytest.mark.parametrize("target", ["sm_90", "sm_120"])
@pytest.mark.parametrize("n", [2, 4, 5, 8])
def test_the_workspace_is_bounded(target, n):
    sizes = {"streams": n, "hidden": 4096, "tokens": 100000, "dtype": "bf16"}
    plan = lathe.explain("mhc_fused_backward", target=target, plan_only=True, **sizes)
    streams, fn = 2 * 100000 * n * 4096, 4 * n * (n + 2) * n * 4096
    assert plan["workspace_bytes"] <= streams / 20 + 4e6 + 2**25 + fn


@pytest.mark.parametrize("size", [4, 8])
def test_large_sinkhorn_logits(device, size):
    given = draw(device, "mhc_pre")
    given["base"][8:] *= size
    check("mhc_pre", given)


def backward_arguments(device, tokens=43):
    given = draw(device, "mhc_fused", tokens=tokens)
    given["projection"] = torch.full((tokens, 25), torch.nan, device=device)
    results = forward("mhc_fused", **given)
    given |= {f"d{name}": torch.randn_like(result) for name, result in results.items()}
    return given | {"residual_out": results["residual_out"]}


@pytest.mark.parametrize("size", [2.0**-40, 2.0**13])
def test_the_size_of_the_gradients_changes_no_bit(device, size):
    given = backward_arguments(device)
    first = lathe.mhc_fused_backward(**given)
    given |= {name: x * size for name, x in given.items() if name.startswith("d")}
    room = torch.full((43, 4, 80), torch.nan).to(given["residual"])
    second = lathe.mhc_fused_backward(**given, dresidual=room[..., :-8])
    assert all(torch.equal(second[name], x * size) for name, x in first.items())
    assert room[..., -8:].isnan().all()


def test_clusters_read_the_streams_once_and_agree_with_two_passes(device):
    if int(lathe.doctor()["gpus"][0]["target"][3:]) < 90:
        pytest.skip("needs clusters")
    given = backward_arguments(device)
    twice = lathe.mhc_fused_backward(**given, config="single=0")
    given["residual_out"].fill_(torch.nan)  # which only the first of two passes reads
    once = lathe.mhc_fused_backward(**given)
    assert all(distance(once[name], twice[name]) < 0.01 for name in twice)


def test_no_tokens_give_zeros(device):
    given = backward_arguments(device, 0)
    poisoned = {f"d{name}": given[name] * torch.nan for name in ("fn", "base", "scale", "weight")}
    assert not any(x.any() for x in lathe.mhc_fused_backward(**given, **poisoned).values())


def test_a_repeated_embedding_frozen_parameters_and_a_second_derivative(device):
    given = draw(device, "mhc_pre")

    def derivatives(run, convert):
        row = convert(given["residual"][:, :1]).requires_grad_()
        others = {name: convert(x) for name, x in given.items()} | {
            "residual": row.expand(-1, 4, -1)
        }
        loss = run(**others)["out"][:, ::2].sum()
        (first,) = torch.autograd.grad(loss, row, retain_graph=True)
        (again,) = torch.autograd.grad(loss, row, create_graph=True)
        return first, torch.autograd.grad(again.float().square().sum(), row)[0]

    got = derivatives(lambda **x: forward("mhc_pre", **x), torch.clone)
    exact = derivatives(lambda **x: plain_mhc("mhc_pre", **EPS, **x), torch.Tensor.double)
    assert all(distance(*pair) < 0.01 for pair in zip(got, exact, strict=True))


def test_bad_arguments_are_named(device):
    given = backward_arguments(device)
    for change, cause in [
        ({"residual_out": None}, "residual_out"),
        ({"projection": None}, "projection"),
        ({"projection": given["projection"][:, 1:]}, "projection must have the shape"),
        ({"dout": given["dout"][1:]}, "dout must have the shape"),
        ({"dfn": given["fn"].half()}, "dfn must have the dtype"),
        ({"dpre_out": given["post"]}, "need the pre_form shifted"),
        ({"dx": given["x"]}, "dx overlaps x"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=cause):
            lathe.mhc_fused_backward(**given | change)
    with pytest.raises(lathe.ArgumentError, match="quantised result needs 2 or 4 streams"):
        lathe.mhc_head(**draw(device, "mhc_head", n=3), quant="fp8_token")
