"""A decay for each key channel (Kimi Delta Attention), against float64 and transformers."""

import inspect

import pytest

import lathe

torch = pytest.importorskip("torch")

from tests.python.test_delta_layer import SLOTS, Layer  # noqa: E402
from tests.python.test_replay import distance  # noqa: E402


def draw(device, tokens, heads=3, key_dim=40, value_dim=24):
    def normal(*shape):
        return torch.randn(*shape, device=device)

    q, k = normal(2, *tokens, heads, key_dim).bfloat16()
    g, beta = -0.3 * normal(*tokens, heads, key_dim).abs(), normal(*tokens, heads).sigmoid()
    state = normal(tokens[0], heads, value_dim, key_dim)
    return [q, k, normal(*tokens, heads, value_dim).bfloat16(), g, beta], state


def in_float64(rows, state):
    q, k, v, g, beta, state = (tensor.double() for tensor in (*rows, state))
    q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None].exp()
        u = beta[:, t, :, None, None] * (v[:, t, :, :, None] - state @ k[:, t, :, :, None])
        state = state + u * k[:, t, :, None]
        outputs.append((state @ q[:, t, :, :, None])[..., 0] * k.shape[-1] ** -0.5)
    return torch.stack(outputs, 1), state


def run(rows, state, op=lathe.gated_delta_decode, **options):
    room = torch.full((*rows[2].shape[:-1], rows[2].shape[-1] + 8), torch.nan).to(state)
    final = torch.full_like(state, torch.nan)
    op(*rows, l2norm=True, initial_state=state, final_state=final, out=room[..., :-8], **options)
    assert room[..., -8:].isnan().all()
    return room[..., :-8], final


def assert_close(got, exact, tolerance=2e-6):
    assert all(distance(*pair) < tolerance for pair in zip(got, exact, strict=True))


@pytest.mark.parametrize("op", [lathe.gated_delta_decode, lathe.gated_delta_prefill])
@pytest.mark.parametrize("sizes", [(3, 40, 24), (1, 128, 128), (2, 133, 5)], ids=str)
def test_the_rule(device, op, sizes):
    """An output in fp32 makes prefill go token by token."""
    rows, state = draw(device, (2, 11), *sizes)
    assert_close(run(rows, state, op), in_float64(rows, state))


def test_transformers_gives_the_same(device):
    kimi = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    rows, state = draw(device, (2, 9))
    out, final = inspect.unwrap(kimi.recurrent_kimi_delta_attention)(
        *(tensor.float() for tensor in rows),
        initial_state=state.mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    assert_close(run(rows, state), (out.double(), final.mT.double()))


@pytest.mark.parametrize("form", ["linear", "raw", "bounded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gate_forms(device, form, dtype):
    (*tokens, g, beta), state = draw(device, (2, 6))
    if form == "linear":
        a, b, options = g.exp().to(dtype), beta, {}
        g = a.double().log()
    else:
        # a is a part of a wider row, and the bias is flat, as models have them.
        a, b = torch.randn_like(g).repeat(1, 1, 1, 2).to(dtype)[..., 3:43], torch.randn_like(beta)
        rate, bias = torch.randn(3, device=device), torch.randn(3, 40, device=device).half()
        options = {"A_log": rate, "dt_bias": bias.flatten() if dtype == torch.float32 else bias}
        shifted, rate, beta = a.double() + bias, rate.double().exp()[:, None], b.double().sigmoid()
        g = -rate * torch.nn.functional.softplus(shifted)
        if form == "bounded":
            g, options["lower_bound"] = -5 * (rate * shifted).sigmoid(), -5
    got = run([*tokens, a, b], state, gate_form=form, **options)
    assert_close(got, in_float64([*tokens, g, beta], state))


@pytest.mark.parametrize("strong", [0, -5, -6.2, -2661, -torch.inf])
def test_any_decay_beside_channels_that_keep_everything(device, strong):
    rows, state = draw(device, (1, 20))
    rows[3][..., ::2], rows[3][..., 1::2] = strong, -1e-4
    assert_close(run(rows, state), in_float64(rows, state))


@pytest.mark.parametrize("bound", [{}, {"lower_bound": -5}], ids=["raw", "bounded"])
def test_no_raw_gate_gives_nan(device, bound):
    rows, state = draw(device, (1, 4))
    rows[3][..., :4] = torch.tensor([-torch.inf, -3e38, 3e38, 100])
    form = {"gate_form": "bounded" if bound else "raw", "A_log": torch.ones(3, device=device)}
    assert all(result.isfinite().all() for result in run(rows, state, **form, **bound))


def test_packed_sequences_in_a_pool(device):
    rows, _ = draw(device, (1, 9))
    pool = torch.randn(4, 3, 24, 40, device=device)
    first = pool.clone()
    starts, slots = (torch.tensor(x, device=device) for x in ([0, 2, 3, 9], [3, -1, 1]))
    out = lathe.gated_delta_decode(
        *(row[0] for row in rows), l2norm=True, cu_seqlens=starts, pool=pool, indices=slots
    )
    for span, slot in [(slice(0, 2), 3), (slice(3, 9), 1)]:
        exact, final = in_float64([row[:, span] for row in rows], first[slot, None])
        assert distance(out[span], exact[0]) < 2**-8 and distance(pool[slot], final[0]) < 2e-6
    assert not out[2].any() and torch.equal(pool[::2], first[::2])


@pytest.mark.parametrize("length", [3, 19])
def test_replay_has_the_bits_of_plain_decode(device, length):
    rows, pool = draw(device, (2, 2 * length - 1))
    plain, slots = pool.clone(), torch.tensor([1, 0], device=device)
    ring = {
        f"ring_{name}": torch.full((2, 3, length, size), torch.nan, device=device)
        for name, size in {"k": 40, "u": 24, "g": 40}.items()
    }
    ring["cursors"] = torch.zeros(2, dtype=torch.int32, device=device)
    for t in range(2 * length - 1):
        token = [row[:, t] for row in rows]
        got = lathe.gated_delta_decode(*token, l2norm=True, pool=pool, indices=slots, **ring)
        lathe.gated_delta_advance(ring["cursors"], length)
        expected = lathe.gated_delta_decode(*token, l2norm=True, pool=plain, indices=slots)
        assert torch.equal(got, expected)
    assert not torch.equal(pool, plain)
    lathe.gated_delta_flush(pool, slots, **ring)
    assert torch.equal(pool, plain)


class KimiLayer(Layer):
    def __init__(self, device):
        super().__init__(device, (2, 2, 32, 64))
        self.weights["dt_bias"] = self.normal(self.heads * self.key_dim)

    def rows(self, *tokens):
        x, z, _, beta = super().rows(*tokens)
        return x, z, self.normal(*tokens, self.heads, self.key_dim), beta


@pytest.mark.parametrize("bound", [{}, {"lower_bound": -5}], ids=["raw", "bounded"])
def test_the_layer_gives_what_its_three_ops_give(device, bound):
    layer = KimiLayer(device)
    layer.check(3, indices=[5, SLOTS, 2], gate_mode="sigmoid", **bound)
    layer.check(2, 4, indices=[2, 7], gate_mode="sigmoid", **bound)


def test_bad_gates_are_refused(device):
    (*tokens, g, beta), state = draw(device, (2, 3))
    raw = {"gate_form": "raw", "A_log": g[0, 0, :, 0]}
    bounded = raw | {"gate_form": "bounded"}
    for gate, options, cause in [
        (g[..., :-1], {}, "g must .*tokens, heads, K"),
        (g.repeat(1, 1, 1, 2)[..., ::2], {}, "g .*contiguous"),
        (g, raw | {"dt_bias": g[0, 0, :, 0]}, "dt_bias .*heads x K"),
        (g[..., 0], raw | {"dt_bias": g[0, 0]}, "dt_bias"),
        (g, bounded, "lower_bound below 0"),
        (g, bounded | {"lower_bound": 5}, "lower_bound below 0"),
        (g, bounded | {"lower_bound": -torch.inf}, "finite lower_bound"),
        (g, raw | {"lower_bound": -5}, "lower_bound needs"),
        (g[..., 0], bounded | {"lower_bound": -5}, "last axis of K"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=cause):
            run([*tokens, gate, beta], state, **options)
