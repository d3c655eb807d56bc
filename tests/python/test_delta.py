"""The delta rule and its convolution from PyTorch, against transformers and FLA."""

import inspect

import pytest

import lathe

torch = pytest.importorskip("torch")
F = torch.nn.functional

import lathe.torch_ops  # noqa: E402
from bench.delta import exact_rule  # noqa: E402

OPS = ["gated_delta_decode", "gated_delta_prefill"]
TOLERANCES = {"gated_delta_decode": 0.002, "gated_delta_prefill": 0.005}


def error(got, exact):
    return ((got.double() - exact.double()).norm() / exact.double().norm()).item()


def draw(device, length, key_dim=32, value_dim=48, sequences=2):
    """q, k, v, g, beta and a state, for two key and four value heads."""
    normal = lambda *shape: torch.randn(sequences, *shape, device=device)  # noqa: E731
    q, k = (normal(length, 2, key_dim).bfloat16() for _ in range(2))
    v = normal(length, 4, value_dim).bfloat16()
    g, beta = -0.01 * normal(length, 4).abs(), normal(length, 4).sigmoid()
    return q, k, v, g, beta, normal(4, value_dim, key_dim) / 4


def run(op, q, k, v, g, beta, state):
    final = torch.full_like(state, torch.nan)
    out = getattr(lathe, op)(q, k, v, g, beta, l2norm=True, initial_state=state, final_state=final)
    return out, final


def unit(x):
    return x.double() * (x.double().square().sum(-1, keepdim=True) + 1e-6).rsqrt()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("oracle", ["recurrent", "chunk"])
def test_agrees_with_transformers_and_float64(device, op, oracle):
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    rule = inspect.unwrap(getattr(model, f"torch_{oracle}_gated_delta_rule"))
    sizes = (4096, 96, 192) if device == "cuda" and oracle == "chunk" else (150, 32, 48)
    q, k, v, g, beta, state = inputs = draw(device, *sizes)
    repeated = [x.float().repeat_interleave(2, 2) for x in (q, k)]
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, final = rule(*repeated, v.float(), g=g, beta=beta, initial_state=state.mT, **options)
    exact = exact_rule(unit(q), unit(k), v, g, beta, state)
    for got, theirs, truth in zip(run(op, *inputs), (out, final.mT), exact, strict=True):
        assert error(got, theirs) < TOLERANCES[op]
        assert error(got, truth) < TOLERANCES[op]


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("sizes", [(128, 128), (96, 192)])
def test_agrees_with_fla(op, sizes):
    fla = pytest.importorskip("fla.ops.gated_delta_rule")
    q, k, v, g, beta, state = inputs = draw("cuda", 4096, *sizes)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "state_v_first": True}
    wide = [x.float() for x in (q, k, v)]
    theirs = fla.fused_recurrent_gated_delta_rule(
        *wide, g=g, beta=beta, initial_state=state, **options
    )
    for got, expected in zip(run(op, *inputs), theirs, strict=True):
        assert error(got, expected) < TOLERANCES[op]


def layer(op, x, ba, weight, a_log, dt_bias, windows, states, **batch):
    """As an engine runs it: packed rows, raw gates and pools, and no kernel in between."""
    row = lathe.causal_conv1d(x, weight, silu=True, pool=windows, **batch)
    q, k, v = row.split([64, 64, 288], -1)
    b, a = ba.chunk(2, -1)
    heads = q.unflatten(-1, (2, 32)), k.unflatten(-1, (2, 32)), v.unflatten(-1, (6, 48))
    gates = {"gate_form": "raw", "A_log": a_log, "dt_bias": dt_bias}
    return getattr(lathe, op)(*heads, a, b, l2norm=True, pool=states, **gates, **batch)


def layer_inputs(device):
    shapes = [(70, 416), (70, 12), (416, 1, 4), 6, 6, (4, 416, 3)]
    tensors = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
    batch = {
        "cu_seqlens": torch.tensor([0, 68, 70], device=device, dtype=torch.int32),
        "indices": torch.tensor([3, 0], device=device),
        "has_initial_state": torch.tensor([True, True], device=device),
        "first_valid_slot": 1,
    }
    return [*tensors, torch.randn(4, 6, 48, 32, device=device)], batch


@pytest.mark.parametrize("op", OPS)
def test_a_layer_from_packed_rows(device, op):
    inputs, batch = layer_inputs(device)
    x, ba, weight, a_log, dt_bias, windows, states = (t.double() for t in inputs)
    out = layer(op, *inputs, **batch)

    whole = torch.cat([windows[3], x[:68].T], 1)
    row = F.silu(F.conv1d(whole[None], weight, groups=416)).mT.bfloat16().double()
    q, k, v = row.split([64, 64, 288], -1)
    g = -a_log.exp() * F.softplus(ba[None, :68, 6:] + dt_bias)
    q, k = (unit(t.unflatten(-1, (2, 32))) for t in (q, k))
    exact, final = exact_rule(
        q, k, v.unflatten(-1, (6, 48)), g, ba[None, :68, :6].sigmoid(), states[3:]
    )
    assert (
        error(out[:68], exact[0]) < TOLERANCES[op]
        and error(inputs[6][3], final[0]) < TOLERANCES[op]
    )
    assert torch.equal(inputs[5][3].double(), whole[:, -3:])
    assert not out[68:].any() and torch.equal(inputs[6][:3].double(), states[:3])


@pytest.mark.parametrize("op", OPS)
def test_torch_compile_gives_the_same_bits(device, op):
    inputs, batch = layer_inputs(device)
    copies = [t.clone() for t in inputs]
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    assert torch.equal(compiled(op, *copies, **batch), layer(op, *inputs, **batch))
    assert all(map(torch.equal, copies, inputs))


@pytest.mark.parametrize("op", [*OPS, "causal_conv1d"])
def test_opcheck(device, op):
    calls, name = [], op if op == "gated_delta_decode" else f"{op}_out"

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.extend([args] if func.name() == f"lathe::{name}" else [])
            return func(*args, **(kwargs or {}))

    inputs, batch = layer_inputs(device)
    with Recorder():
        layer(op if op in OPS else OPS[0], *inputs, **batch)
    (arguments,) = calls
    torch.library.opcheck(getattr(torch.ops.lathe, name).default, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_graph_replays_with_other_indices_and_lengths(op):
    inputs, batch = layer_inputs("cuda")
    copies = [t.clone() for t in inputs]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(op, *inputs, **batch)
    batch["indices"].copy_(torch.tensor([1, 2]))
    batch["cu_seqlens"][1] = 3
    graph.replay()
    assert torch.equal(out, layer(op, *copies, **batch))
    assert all(map(torch.equal, copies, inputs))


@pytest.mark.parametrize("op", OPS)
def test_more_query_heads_set_the_outputs_shape(device, op):
    q, k, v, *_ = draw(device, 3, 32, 32)
    assert getattr(lathe, op)(v, k, q, l2norm=True).shape == v.shape


@pytest.mark.parametrize("op", OPS)
def test_mistakes_are_named(device, op):
    q, k, v, g, beta, state = draw(device, 3)
    rule = getattr(lathe, op)
    with pytest.raises(
        lathe.ArgumentError, match=r"initial_state must have the shape \[2, 4, 48, 32"
    ):
        rule(q, k, v, initial_state=state.mT.contiguous())
    with pytest.raises(lathe.ArgumentError, match="gate_form must be one of"):
        rule(q, k, v, gate_form="exp")
    with pytest.raises(lathe.ArgumentError, match="v must be a tensor"):
        rule(q, k, [1])
    with pytest.raises(lathe.ArgumentError, match="has no gradient"):
        rule(q, k, v, g.requires_grad_(), beta, pool=state, indices=torch.arange(2, device=device))


@pytest.mark.parametrize("op", [lathe.gated_delta_decode, lathe.gated_delta_prefill])
def test_no_argument_is_replaced_or_ignored(device, op):
    q = torch.randn(1, 3, 2, 32, device=device, dtype=torch.bfloat16)
    raw = {"gate_form": "raw", "g": q[..., 0], "A_log": q[0, 0, :, 0]}
    for options, message in [
        ({"scale": 0.0}, "scale must not be 0"),
        ({"first_valid_slot": 1}, "first_valid_slot needs pool"),
        ({"double_beta": True, **raw}, "double_beta needs beta"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=message):
            op(q, q, q, **options)
