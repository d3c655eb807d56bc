"""The backward kernels of the convolution and the gated norms, against autograd in float64."""

from itertools import pairwise

import pytest

import lathe

torch = pytest.importorskip("torch")

from lathe._plain_norm import plain_norm  # noqa: E402


def leaves(*tensors):
    return [None if x is None else x.double().requires_grad_() for x in tensors]


def assert_gradients(got, inputs):
    for ours, leaf in zip(got, inputs, strict=True):
        assert (ours is None) == (leaf is None)
        if ours is not None:
            tolerance = max(torch.finfo(ours.dtype).eps, 3e-6)
            assert (ours - leaf.grad).norm() <= tolerance * leaf.grad.norm()


def guarded_like(x):
    room = torch.full((*x.shape[:-1], x.shape[-1] + 8), torch.nan).to(x)
    return room[..., :-8], lambda: room[..., -8:].isnan().all()


def check_convolution(device, starts, total, channels=40, width=4, dtype=torch.bfloat16, **options):
    """Each sequence is differentiated alone. Rows in none hold NaN, and must get zeros."""
    x, dy = torch.randn(2, total, channels, device=device).to(dtype)
    weight, bias = torch.randn(channels, width).to(x) / 2, torch.randn(channels, device=device)
    first, dlast = torch.randn(2, len(starts) - 1, width - 1, channels, device=device).mT
    wide = wide_x, wide_weight, wide_bias, wide_first = leaves(x, weight, bias, first)
    loss = sum(0 * leaf.sum() for leaf in wide)
    for n, (begin, end) in enumerate(pairwise(starts)):
        inputs = torch.cat([wide_first[n], wide_x[begin:end].T], 1)
        loss = loss + (inputs[:, end - begin :] * dlast[n]).sum()
        if end > begin:
            y = torch.conv1d(inputs, wide_weight[:, None], wide_bias, groups=channels)
            y = torch.nn.functional.silu(y) if options.get("silu") else y
            loss = loss + (y.T * dy[begin:end]).sum()
    loss.backward()

    for rows in (x, dy):
        rows[: starts[0]] = rows[starts[-1] :] = torch.nan
    dx, is_guarded = guarded_like(x)
    options |= {"cu_seqlens": torch.tensor(starts, device=device), "dfinal_state": dlast}
    got = lathe.causal_conv1d_backward(dy, x, weight, bias, initial_state=first, dx=dx, **options)
    assert_gradients(got, wide)
    again = lathe.causal_conv1d_backward(dy, x, weight, bias, initial_state=first, **options)
    assert is_guarded() and all(map(torch.equal, got, again))


@pytest.mark.parametrize(
    ("starts", "total"),
    [([0, 1], 1), ([0, 0, 2, 2, 3, 70, 70], 70), ([20, 32, 32, 48, 49], 96), ([0, 0], 0), ([3], 5)],
    ids=str,
)
def test_packed_short_and_empty_sequences(device, starts, total):
    check_convolution(device, starts, total, silu=True)


def test_random_lengths(device):
    for _ in range(25):
        total = torch.randint(1, 200, ()).item()
        starts = torch.randint(0, total + 1, (torch.randint(2, 30, ()).item(),)).sort().values
        check_convolution(device, starts.tolist(), total, silu=True)


@pytest.mark.parametrize(
    ("channels", "width", "dtype", "options"),
    [
        (520, 2, torch.float16, {"config": "threads=64,vector=8,ahead=3"}),
        (37, 3, torch.bfloat16, {"silu": True}),
        (16, 7, torch.bfloat16, {"silu": True}),
        (24, 8, torch.float32, {"silu": True}),
        pytest.param(8192, 4, torch.bfloat16, {"silu": True}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_other_shapes(device, channels, width, dtype, options):
    check_convolution(device, [0, 2, 45, 61], 61, channels, width, dtype, **options)


def test_a_batch_with_the_gradient_of_a_sum(device):
    x, weight = torch.randn(3, 24, 19, device=device).mT, torch.randn(24, 1, 4, device=device)
    wide = leaves(x, weight)
    torch.conv1d(wide[0].mT, wide[1], padding=3, groups=24)[..., :-3].sum().backward()
    got = lathe.causal_conv1d_backward(x.new_ones(()).expand_as(x), x, weight)
    assert_gradients(got, [*wide, None, None])


def test_wrong_lengths_stay_in_bounds(device):
    x, weight = torch.randn(50, 40, device=device), torch.randn(40, 4, device=device)
    dx, is_guarded = guarded_like(x)
    for starts in ([-5, 70, 3, 2**31 - 1], [40, 30, 20, 50, 0]):
        lathe.causal_conv1d_backward(x, x, weight, cu_seqlens=x.new_tensor(starts).long(), dx=dx)
        assert is_guarded() and dx.isfinite().all()


@pytest.mark.parametrize(
    ("op", "mode", "shape", "dtype"),
    [
        ("rms_norm", "silu", (37, 128), torch.bfloat16),
        ("rms_norm", "silu_before", (9, 771), torch.float16),
        ("layer_norm", "sigmoid", (9, 771), torch.bfloat16),
        ("layer_norm", "silu_before", (5, 2048), torch.float32),
        ("layer_norm", "silu", (2, 140001), torch.float32),
        pytest.param("rms_norm", "silu", (262144, 128), torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_gated_norm(device, op, mode, shape, dtype):
    x, gate, dy, dtotal = torch.randn(4, *shape, device=device).to(dtype)
    weight, bias = torch.randn(2, shape[1], device=device).to(dtype)
    gating = {"gate": gate, "gate_mode": mode, "weight_offset": True}
    kept = {name: torch.empty(shape[0], device=device) for name in ("mean", "rstd")}
    if op == "rms_norm":
        del kept["mean"]
    getattr(lathe, op)(x, weight, bias=bias, eps=1e-5, **gating, **kept)
    wide = leaves(x, weight, bias, gate)
    y = plain_norm(op, *wide[:2], bias=wide[2], eps=1e-5, **gating | {"gate": wide[3]})
    (y * dy + wide[0] * dtotal).sum().backward()

    dgate, is_guarded = guarded_like(x)
    got = getattr(lathe, f"{op}_backward")(
        dy, x, *kept.values(), weight, dresidual=dtotal, dbias=True, dgate=dgate,
        bias=None if mode == "silu_before" else bias, **gating,
    )  # fmt: skip
    assert_gradients([*got, dgate], wide)
    assert is_guarded()


def test_wrong_calls_are_refused(device):
    x, weight = torch.randn(6, 16, device=device), torch.randn(16, 4, device=device)
    norm, conv = (lathe.rms_norm_backward, x[:, 0].clone()), (lathe.causal_conv1d_backward, weight)
    for (op, third), options, cause in [
        (norm, {"gate": x}, "dgate must be given"),
        (norm, {"dgate": x.clone()}, "dgate must be given"),
        (norm, {"gate_mode": "silu"}, "gate and gate_mode"),
        (norm, {"bias": x[0]}, "bias is only for"),
        (conv, {"dx": x}, "overlap"),
        (conv, {"dweight": weight.half()}, "dweight"),
        (conv, {"dbias": x[0].clone()}, "dbias must be given"),
        (conv, {"dfinal_state": x}, "dfinal_state"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=cause):
            op(x, x, third, **options)
