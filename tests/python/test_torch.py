"""The norms from PyTorch, against PyTorch's own in float64."""

import pytest

import lathe

torch = pytest.importorskip("torch")
F = torch.nn.functional

import lathe.nn  # noqa: E402
from tests.python.registered import call, registered  # noqa: E402

OPS = ["rms_norm", "layer_norm"]


def reference(op, x, weight=None, bias=None, eps=1e-5, axes=1):
    y = getattr(F, op)(x.double(), x.shape[-axes:], eps=eps)
    y = y if weight is None else y * weight.double()
    return y if bias is None else y + bias.double()


def assert_rounded(got, exact):
    """Off by one rounding, and by the arithmetic's error at the scale of the largest value."""
    arithmetic = torch.finfo(torch.promote_types(got.dtype, torch.float32)).eps
    slack = 16 * arithmetic * exact.abs().max().item()
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2, atol=slack)


def leaves(device, dtype, *shapes):
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("hidden", [128, 769])
def test_results_and_gradients_agree_with_pytorch(device, op, dtype, hidden):
    inputs = x, weight, bias = leaves(device, dtype, (3, 11, hidden), hidden, hidden)
    exact_inputs = [t.detach().double().requires_grad_() for t in inputs]
    dy = torch.randn_like(x)
    y = getattr(lathe, op)(x, weight, bias=bias, eps=1e-5)
    exact = reference(op, *exact_inputs)
    assert y.dtype == dtype
    assert_rounded(y, exact)
    with torch.no_grad():
        assert torch.equal(getattr(lathe, op)(x, weight, bias=bias, eps=1e-5), y)
    gradients = torch.autograd.grad(y, inputs, dy)
    for got, expected in zip(
        gradients, torch.autograd.grad(exact, exact_inputs, dy.double()), strict=True
    ):
        assert_rounded(got, expected)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight": (6,), "bias": (6,)},
        {"weight": (3, 6), "weight_offset": True},
        {"weight": (3, 6), "bias": (3, 6), "axes": 2},
        {"weight": (6,), "residual": (2, 3, 6)},
        {"weight": (6,), "bias": (6,), "gate": (2, 3, 6)},
        {"weight": (6,), "gate": (2, 3, 6), "gate_mode": "sigmoid", "residual": (2, 3, 6)},
        {"weight": (6,), "gate": (2, 3, 6), "gate_mode": "silu_before"},
    ],
    ids=lambda options: "-".join(options),
)
def test_gradcheck(device, op, options):
    shapes = {"x": (2, 3, 6)} | {k: v for k, v in options.items() if isinstance(v, tuple)}

    def function(*tensors):
        return getattr(lathe, op)(**(options | dict(zip(shapes, tensors, strict=True))))

    assert torch.autograd.gradcheck(function, leaves(device, torch.float64, *shapes.values()))


@pytest.mark.parametrize("gate_mode", ["silu", "sigmoid", "silu_before"])
@pytest.mark.parametrize("wide", [None, "residual", "out"])
@pytest.mark.parametrize("trained", ["x gate weight bias", "gate", "weight"])
def test_a_gated_norms_gradients_are_rounded_once(device, gate_mode, wide, trained):
    packed = torch.randn(7, 2, 3, 128, device=device).bfloat16()
    weight, bias = torch.randn(2, 128, device=device).bfloat16()
    given = {"x": packed[:, 0], "gate": packed[:, 1], "weight": weight, "bias": bias}
    exact = {name: tensor.double() for name, tensor in given.items()}
    inputs, exact_inputs = (
        [d[n].requires_grad_() for n in trained.split()] for d in (given, exact)
    )
    options, total = {"out_dtype": torch.float32} if wide == "out" else {}, exact["x"]
    if wide == "residual":
        options = {"residual": torch.randn(7, 3, 128, device=device)}
        total = total + options["residual"]
    result = lathe.rms_norm(**given, eps=1e-5, gate_mode=gate_mode, **options)
    y = result[0] if wide == "residual" else result
    factor = (torch.sigmoid if gate_mode == "sigmoid" else F.silu)(exact["gate"])
    before, after = (factor, 1) if gate_mode == "silu_before" else (1, factor)
    exact_y = reference("rms_norm", total * before, exact["weight"], exact["bias"]) * after
    dy = torch.randn_like(y)
    wanted = torch.autograd.grad(exact_y, exact_inputs, dy.double())
    for got, expected in zip(torch.autograd.grad(y, inputs, dy), wanted, strict=True):
        assert_rounded(got, expected)


def test_only_the_gradients_asked_for(device):
    x = torch.randn(9, 128, device=device)
    weight, bias = leaves(device, torch.float32, 128, 128)
    lathe.layer_norm(x, weight.detach(), bias).sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 9))
    lathe.layer_norm(x[:0], weight).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("gate_mode", ["sigmoid", "silu_before"])
def test_second_derivatives_and_batched_gradients(device, op, gate_mode):
    inputs = leaves(device, torch.float64, (2, 6), 6, 6, (2, 6), (2, 6))

    def norm(x, weight, bias, residual, gate):
        options = {"gate": gate, "gate_mode": gate_mode, "weight_offset": True}
        return getattr(lathe, op)(x, weight, bias=bias, residual=residual, **options)

    outputs = norm(*inputs)
    cotangents = [torch.randn_like(output) for output in outputs]
    by_kernel = torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True)
    torch.testing.assert_close(
        torch.autograd.grad(outputs, inputs, cotangents, create_graph=True), by_kernel
    )
    assert torch.autograd.gradcheck(norm, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(norm, inputs, fast_mode=True)


def test_rounding_twice_is_hugging_faces_order(device):
    x, weight, gate = (
        torch.randn(s, device=device).bfloat16() for s in ((64, 128), 128, (64, 128))
    )
    llama = weight * F.rms_norm(x.float(), (128,), eps=1e-6).bfloat16()
    qwen = (llama * F.silu(gate.float())).bfloat16()
    assert (lathe.rms_norm(x, weight, rounding="twice") != llama).float().mean() < 1e-3
    assert (lathe.rms_norm(x, weight, gate=gate, rounding="twice") != qwen).float().mean() < 1e-3
    assert (lathe.rms_norm(x, weight) != llama).float().mean() > 0.2


def test_strided_heads_in_place_leave_the_rest_alone(device):
    packed = torch.randn(5, 4, 256, device=device)
    before = packed.clone()
    q = packed[..., :128]
    assert lathe.rms_norm(q, eps=1e-5, out=q) is q
    assert_rounded(q, reference("rms_norm", before[..., :128]))
    assert torch.equal(packed[..., 128:], before[..., 128:])


def test_eager_outputs_are_laid_out_as_empty_like_would(device):
    dense = torch.randn(6, 4, 128, device=device)
    for x in (dense, dense.transpose(0, 1), dense[:, :2], dense[:0], dense[0, 0]):
        y, total = lathe.rms_norm(x, eps=1e-5, residual=x)
        assert y.stride() == total.stride() == torch.empty_like(x).stride()
        assert y.device == x.device and torch.equal(total, 2 * x)
        torch.testing.assert_close(y, reference("rms_norm", total).float())


def test_eager_outputs_of_many_shapes_in_turn(device):
    # More shapes than the extension keeps the allocator's arguments for.
    x = torch.randn(130, 8, device=device)
    for rows in [*range(1, 131), *range(130, 0, -1)]:
        for given in (x[:rows], x[:rows].view(rows, 1, 8), x[:rows].half()):
            y = lathe.rms_norm(given)
            assert (y.shape, y.stride(), y.dtype) == (given.shape, given.stride(), given.dtype)


def test_autograd_notices_an_output_that_it_had_saved(device):
    (scale,) = leaves(device, torch.float32, 128)
    x = torch.randn(2, 128, device=device)
    loss = (x * scale).sum()
    lathe.rms_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(lathe.ArgumentError, match="under autograd"):
        lathe.rms_norm(x, scale, out=x)
    with torch.inference_mode():
        fresh = x.clone()
        assert lathe.rms_norm(fresh, scale, out=fresh) is fresh


def test_a_wrong_layout_or_dtype_names_the_argument(device):
    x = torch.randn(128, 128, device=device)
    with pytest.raises(lathe.ArgumentError, match="out must have the stride 1 on axis 1"):
        lathe.rms_norm(x, out=x.T.clone())
    with pytest.raises(lathe.ArgumentError, match=r"x must have the dtype .* got int64"):
        lathe.rms_norm(x.long())
    with pytest.raises(lathe.ArgumentError, match="residual must have the dtype fp32"):
        lathe.rms_norm(x, residual=x.half())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_cpu_tensor_is_named(requires_grad):
    with pytest.raises(lathe.ArgumentError, match="x must be on a CUDA device, but is on the CPU"):
        lathe.rms_norm(torch.randn(2, 8, requires_grad=requires_grad))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("fused", [False, True])
def test_opcheck(device, op, fused):
    x, weight, bias, residual = leaves(device, torch.float32, (3, 128), 128, 128, (3, 128))
    inputs = {"x": x} | ({"weight": weight, "bias": bias, "residual": residual} if fused else {})
    wanted = "out residual_out" if fused else "out"
    torch.library.opcheck(*registered(op, **inputs, eps=1e-5, wanted=wanted))

    inputs = {name: tensor.detach() for name, tensor in inputs.items()}
    out, total, rstd, mean, *_ = call(op, **inputs, eps=1e-5, wanted=wanted)
    statistics = {"rstd": rstd} | ({"mean": mean} if op == "layer_norm" else {})
    outputs = {"out": out, "residual_out": total if fused else None}
    torch.library.opcheck(*registered(f"{op}_out", **inputs, **outputs, **statistics, eps=1e-5))

    read = {"x": inputs["x"], "dy": out, "weight": inputs.get("weight"), **statistics}
    read["dresidual"] = inputs.get("residual")
    gradients = {f"d{n}": torch.empty_like(t) for n, t in inputs.items() if n != "residual"}
    torch.library.opcheck(*registered(f"{op}_backward", **read, **gradients))


def compiled(function, device, **options):
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_compile_with_gradients_and_dynamic_shapes(device):
    def block(x, residual, weight):
        y, total = lathe.rms_norm(x * 2, weight, residual=residual)
        return lathe.layer_norm(y, weight, weight, gate=x) + total

    fast = compiled(block, device, dynamic=True)
    for rows in (5, 40):
        inputs = leaves(device, torch.float32, (rows, 128), (rows, 128), 128)
        results = [fast(*inputs), block(*inputs)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in results))


def test_a_tracer_that_runs_real_tensors_sees_the_op(device):
    from torch.fx.experimental.proxy_tensor import make_fx

    first, second = (torch.randn(5, 128, device=device) for _ in range(2))
    traced = make_fx(lambda x: lathe.rms_norm(x, eps=1e-5))(first)
    assert_rounded(traced(second), reference("rms_norm", second))


def test_compile_in_place(device):
    def step(x, residual):
        lathe.rms_norm(x, eps=1e-5, residual=residual, out=x, residual_out=residual)

    x, residual = (torch.randn(5, 128, device=device) for _ in range(2))
    total = x + residual
    compiled(step, device)(x, residual)
    assert torch.equal(residual, total)
    assert_rounded(x, reference("rms_norm", total))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {}),
        ("RMSNorm", {"eps": 1e-3, "elementwise_affine": False}),
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False}),
    ],
)
@pytest.mark.parametrize("shape", [(128,), (4, 32)])
def test_modules_drop_in(device, name, options, shape):
    theirs = getattr(torch.nn, name)(shape, device=device, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = getattr(lathe.nn, name)(shape, device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    # Small enough for eps to matter, and with three strides.
    x = (torch.randn(2, 3, 5, *shape, device=device) * 1e-3).transpose(1, 2).requires_grad_()
    dy = torch.randn_like(x) * 1e-3
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(compiled(ours, device)(x), theirs(x))
    gradients = [torch.autograd.grad(m(x), [x, *m.parameters()], dy) for m in (ours, theirs)]
    torch.testing.assert_close(*gradients)
    with pytest.raises(lathe.ArgumentError, match="must end in the shape"):
        ours(x[..., :8])
    torch.compiler.reset()


def test_rms_norm_module_has_pytorchs_default_eps_in_bf16(device):
    x = (torch.randn(4, 128, device=device) * 1e-3).bfloat16()
    ours, theirs = (m.RMSNorm(128, device=device, dtype=x.dtype)(x) for m in (lathe.nn, torch.nn))
    torch.testing.assert_close(ours, theirs)


def test_modules_run_on_the_cpu():
    x = torch.randn(3, 8)
    assert torch.equal(lathe.nn.LayerNorm(8)(x), torch.nn.LayerNorm(8)(x))
    assert torch.equal(lathe.nn.RMSNorm(8)(x), torch.nn.RMSNorm(8)(x))


@pytest.mark.gpu
@pytest.mark.parametrize("by_capsules", [False, True])
def test_cuda_graph_of_a_first_call_and_its_backward(monkeypatch, by_capsules):
    if by_capsules:
        launch = lathe._native.launch
        monkeypatch.setattr("lathe._tensors.HAS_EXCHANGE_TABLE", False)
        monkeypatch.setattr("lathe._native.launch", lambda *call: call[-1] and launch(*call))
    hidden = 1240 + 8 * by_capsules
    x, weight = leaves("cuda", torch.float32, (7, hidden), hidden)
    dy = torch.randn_like(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = lathe.rms_norm(x, weight, 1e-5)
        gradients = torch.autograd.grad(y, (x, weight), dy)
    for _ in range(2):
        x.data.normal_()
        graph.replay()
        exact_inputs = [t.detach().double().requires_grad_() for t in (x, weight)]
        exact = reference("rms_norm", *exact_inputs)
        assert_rounded(y, exact)
        for got, expected in zip(
            gradients, torch.autograd.grad(exact, exact_inputs, dy.double()), strict=True
        ):
            assert_rounded(got, expected)


@pytest.mark.gpu
def test_a_cpu_weight_is_named_and_nothing_is_copied():
    x = torch.randn(4, 128, device="cuda")
    with pytest.raises(lathe.ArgumentError, match="weight must be on a CUDA device"):
        lathe.rms_norm(x, torch.ones(128))
    out = torch.empty_like(x)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    lathe.rms_norm(x, out=out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
