"""The delta rule's backward pass against autograd in float64, for each head on its own."""

import inspect

import pytest

import lathe

torch = pytest.importorskip("torch")

from lathe._plain_delta import plain_rule  # noqa: E402
from tests.python import emulation  # noqa: E402

WIDE = (1, 1, 2, 128, 128)
NARROW = (2, 2, 4, 40, 24)
BY_CHANNEL = pytest.mark.parametrize("channels", [False, True], ids=["heads", "channels"])


def draw(device, lengths, sizes=NARROW, channels=False, dtype=torch.bfloat16, margin=0):
    """The arguments of the backward op, for packed sequences."""
    query_heads, key_heads, value_heads, key_dim, value_dim = sizes
    heads, tokens = max(query_heads, value_heads), sum(lengths) + 2 * margin

    def normal(*shape):
        return torch.randn(*shape, device=device)

    states = (len(lengths), heads, value_dim, key_dim)
    return {
        "dout": normal(tokens, heads, value_dim).to(dtype),
        "q": normal(tokens, query_heads, key_dim).to(dtype),
        "k": normal(tokens, key_heads, key_dim).to(dtype),
        "v": normal(tokens, value_heads, value_dim).to(dtype),
        "g": -0.03 * normal(tokens, heads, *[key_dim] * channels).abs(),
        "beta": normal(tokens, heads).sigmoid(),
        "cu_seqlens": torch.tensor([margin, *lengths], device=device).cumsum(0),
        "initial_state": normal(*states) / 4,
        "dfinal_state": normal(*states) / 16,
        "l2norm": True,
    }


def with_raw_gates(given, form="raw", dtype=torch.bfloat16):
    g = given["g"]
    given |= {"g": torch.randn_like(g).to(dtype), "beta": given["beta"].logit().to(dtype)}
    given |= {
        "A_log": torch.randn_like(given["beta"][0]) / 2,
        "dt_bias": torch.randn_like(g[0]) - 3,
    }
    return given | {"gate_form": form, "lower_bound": -5 if form == "bounded" else None}


def in_float64(given):
    wide = {
        n: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
        for n, x in given.items()
    }
    cotangents = wide.pop("dout"), wide.pop("dfinal_state", None)
    inputs = {
        n: x.requires_grad_()
        for n, x in wide.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    pairs = zip(plain_rule(**wide), cotangents, strict=True)
    loss = sum((result * d).sum() for result, d in pairs if d is not None)
    return dict(zip(inputs, torch.autograd.grad(loss, [*inputs.values()]), strict=True))


def backward(given, **options):
    """With every gradient poisoned, and those of the tokens guarded."""
    rooms = {}
    for name in ("q", "k", "v", "g", "beta"):
        if given.get(name) is not None:
            *others, last = given[name].shape
            rooms[name] = given[name].new_full((*others, last + 8), torch.nan)
    buffers = {f"d{name}": room[..., :-8] for name, room in rooms.items()}
    if given.get("initial_state") is not None:
        buffers["dinitial_state"] = torch.full_like(given["initial_state"], torch.nan)
    got = lathe.gated_delta_backward(**given, **buffers, **options)
    assert all(room[..., -8:].isnan().all() for room in rooms.values())
    return got


def errors(got, exact):
    """The worst head's. A parameter's gradient is one sum for a head, which may be near zero."""
    worst = {}
    for name, wanted in exact.items():
        rows = (1, -1) if name in ("A_log", "dt_bias") else (wanted.shape[1], -1)
        off, size = (
            (x if rows[0] == 1 else x.transpose(0, 1)).reshape(rows).norm(dim=1)
            for x in (got[name] - wanted, wanted)
        )
        worst[name] = torch.where(off == 0, 0, off / size).nan_to_num(torch.inf).max().item()
    return worst


def check(given, in_chunks=True, exact=None, **options):
    """Chunks are never as precise as fp32, so the initial state's gradient shows the path."""
    worst = errors(backward(given, **options), exact or in_float64(given))
    assert max(worst.values()) < 0.01, worst
    assert not in_chunks or worst["initial_state"] > 1e-5


def configs(sizes):
    names = ("query_heads", "key_heads", "value_heads", "key_dim", "value_dim")
    problem = dict(zip(names, sizes, strict=True), dtype="bf16")
    every = lathe.explain("gated_delta_backward", plan_only=True, **problem)["configs"]
    # The emulator is slow, and takes each value of each knob once.
    chosen = ("wgmma=1,groups=2,prepared=1", "wgmma=0,groups=1,prepared=1")
    return [c for c in every if c.startswith(chosen) or not emulation.active()]


@BY_CHANNEL
def test_every_config(device, channels):
    given = draw(device, [130, 0, 1], WIDE, channels, margin=2)
    exact = in_float64(given)
    for config in configs(WIDE):
        check(given, exact=exact, config=config)


@pytest.mark.parametrize(
    ("sizes", "head_map", "dtype"),
    [
        (NARROW, "cyclic", torch.bfloat16),
        ((6, 2, 2, 64, 72), "grouped", torch.float16),
        pytest.param((3, 1, 3, 96, 192), "cyclic", torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param((16, 16, 48, 128, 128), "grouped", torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@BY_CHANNEL
def test_sizes_and_shared_heads(device, sizes, head_map, dtype, channels):
    check(draw(device, [63, 65], sizes, channels, dtype) | {"head_map": head_map, "scale": 0.3})


@pytest.mark.parametrize("form", ["linear", "raw", "double", "bounded", "absent"])
@BY_CHANNEL
def test_gate_forms(device, form, channels):
    given = draw(device, [100, 30], channels=channels or form == "bounded")
    if form == "linear":
        given |= {"g": given["g"].exp(), "gate_form": form}
        given["g"][::17] = 1e-6
    elif form == "absent":
        given |= {"g": None, "beta": None}
    else:
        dtype = torch.float32 if form == "double" else torch.bfloat16
        given = with_raw_gates(given, form.replace("double", "raw"), dtype)
    check(given | {"double_beta": form == "double"})


def repeat_key(given, g, beta):
    given["k"][:], given["g"][:], given["beta"][:] = given["k"][0].clone(), g, beta


def close_gates(given, value):
    given["g"][1:][torch.rand(len(given["g"]) - 1) < 0.1] = value


TRAPS = {
    "g of 0": lambda x: x["g"].zero_(),
    "g of -5": lambda x: x["g"].fill_(-5),
    "g of -10": lambda x: x["g"].fill_(-10),
    "gates that close": lambda x: close_gates(x, -torch.inf),
    "beta of 0": lambda x: x["beta"].zero_(),
    "some beta of 0": lambda x: x["beta"][::3].zero_(),
    "a tiny beta": lambda x: x["beta"].mul_(1e-7),
    "a repeated key": lambda x: repeat_key(x, -1e-3, 0.835),
    "tiny gradients": lambda x: (x["dout"].mul_(1e-12), x["dfinal_state"].mul_(1e-12)),
    "large gradients": lambda x: (x["dout"].mul_(1e4), x["dfinal_state"].mul_(1e4)),
    "a tiny dout beside the state's": lambda x: x["dout"].mul_(1e-12),
    "only the last token's loss": lambda x: (x["dout"][:-1].zero_(), x["dfinal_state"].zero_()),
    "values of unlike sizes": lambda x: x["v"][..., :64].mul_(1e6),
}


@pytest.mark.parametrize("trap", TRAPS)
@BY_CHANNEL
def test_traps_stay_on_the_tensor_cores(device, trap, channels):
    given = draw(device, [100 if emulation.active() else 300], WIDE, channels)
    TRAPS[trap](given)
    check(given, config=configs(WIDE)[0])


def test_a_decay_that_leaves_next_to_nothing(device):
    given = draw(device, [100])
    check(given | {"g": given["g"] - 30})


@pytest.mark.parametrize("strong", [-6.2, -2661, -torch.inf])
def test_strong_channels_beside_weak_ones(device, strong):
    given = draw(device, [100], channels=True)
    given["g"][..., ::2] = strong
    check(given)


ODDITIES = {
    "a gate that grows": lambda x: x["g"].fill_(0.02),
    "beta near 2 on one key": lambda x: repeat_key(x, 0, 1.95),
    "small queries": lambda x: x["q"].mul_(1e-7),
    "large queries": lambda x: x["q"].mul_(1e6),
    "small keys": lambda x: x["k"].mul_(1e-9),
    "long keys": lambda x: (x["k"].mul_(1e3), x["beta"].mul_(1e-6)),
}


@pytest.mark.parametrize("oddity", ODDITIES)
@BY_CHANNEL
def test_odd_data_without_the_l2_norm(device, oddity, channels):
    given = draw(device, [70, 3], channels=channels) | {"l2norm": False}
    given["k"] = torch.nn.functional.normalize(given["k"].float(), dim=-1).bfloat16()
    ODDITIES[oddity](given)
    check(given, in_chunks=False)


@BY_CHANNEL
def test_fp32_goes_token_by_token(device, channels):
    given = draw(device, [66, 0, 2], (2, 1, 1, 35, 70), channels, torch.float32, margin=1)
    given = with_raw_gates(given, dtype=torch.float32) | {"head_map": "cyclic"}
    given["A_log"] = given["A_log"].float()
    assert max(errors(backward(given), in_float64(given)).values()) < 1e-5


@BY_CHANNEL
def test_a_long_sequence_is_cut_exactly(device, channels):
    given = draw(device, [1100, 70], (1, 1, 1, 40, 24), channels)
    given["g"] /= 100
    given["beta"] /= 16
    check(given)
    whole = backward(given, batch_invariant=True)
    assert not torch.equal(backward(given)["initial_state"], whole["initial_state"])
    assert all(torch.equal(x, whole[n]) for n, x in backward(given, batch_invariant=True).items())


@pytest.mark.parametrize("tokens", [0, 3])
def test_with_no_sequences_all_is_zero(device, tokens):
    given = with_raw_gates(draw(device, [5]))
    given = {
        n: x[:tokens] if n in ("dout", "q", "k", "v", "g", "beta") else x for n, x in given.items()
    }
    given |= {"cu_seqlens": given["cu_seqlens"][:1], "initial_state": None, "dfinal_state": None}
    assert not any(gradient.any() for gradient in backward(given).values())


def test_lengths_that_make_no_sense_stay_in_bounds(device):
    given = draw(device, [70, 70, 70])
    for bounds in ([200, 20, 210, 10], [-5, 2**40, -(2**40), 211]):
        backward(given | {"cu_seqlens": torch.tensor(bounds, device=device)})


@pytest.mark.parametrize(
    ("model", "function"),
    [
        ("qwen3_next", "torch_chunk_gated_delta_rule"),
        ("kimi_linear", "recurrent_kimi_delta_attention"),
    ],
)
def test_transformers_gives_the_same(device, model, function):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    given = draw(device, [90], channels=model == "kimi_linear")
    names = ("q", "k", "v", "g", "beta", "initial_state")
    *rows, state = inputs = [given[name].float().clone().requires_grad_() for name in names]
    rows[:2] = (x.repeat_interleave(2, 1) for x in rows[:2])
    out, final = inspect.unwrap(getattr(module, function))(
        *(x[None] for x in rows),
        initial_state=state.mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    loss = (out * given["dout"]).sum() + (final.mT * given["dfinal_state"]).sum()
    check(given, exact=dict(zip(names, torch.autograd.grad(loss, inputs), strict=True)))


def test_bad_arguments_are_named(device):
    given = draw(device, [9])
    for change, cause in [
        ({"dout": given["dout"][1:]}, "dout must have the shape"),
        ({"dq": given["q"].float()}, "dq must have the dtype"),
        ({"dg": given["g"][:, 1:].clone()}, "dg must have the shape"),
        ({"dA_log": given["g"][0].clone()}, "dA_log needs A_log"),
        ({"dfinal_state": given["dfinal_state"].half()}, "dfinal_state must have the dtype"),
        ({"k": given["k"][:, :1]}, "q and v must each have the 1 heads of k"),
        ({"dv": given["v"]}, "dv overlaps v"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=cause):
            lathe.gated_delta_backward(**given | change)
