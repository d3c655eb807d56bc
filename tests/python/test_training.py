"""The delta-rule layer and mHC under autograd, as trainers run them."""

import pytest

import lathe

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from lathe._plain_delta import plain_conv, plain_rule  # noqa: E402
from lathe._plain_norm import plain_norm  # noqa: E402
from tests.python import test_mhc_gradients  # noqa: E402
from tests.python.test_replay import distance  # noqa: E402

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 4, 40, 24
CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM


def draw(device, *tokens, decays=()):
    def normal(*shape):
        return torch.randn(*shape, device=device).bfloat16()

    given = {"x": normal(*tokens, CHANNELS), "z": normal(*tokens, HEADS, VALUE_DIM)}
    given |= {"g": normal(*tokens, HEADS, *decays), "beta": normal(*tokens, HEADS)}
    given |= {"conv_weight": normal(CHANNELS, 4) / 2, "norm_weight": normal(VALUE_DIM)}
    given |= {"A_log": normal(HEADS).float() / 2, "dt_bias": normal(HEADS, *decays).float() - 3}
    return given


def layer(**given):
    return lathe.gated_delta_layer(**given, key_dim=KEY_DIM)


def plain_layer(x, z, g, beta, conv_weight, norm_weight, **options):
    mixed = plain_conv(x, conv_weight, silu=True, **options)[0]
    q, k, v = mixed.split([KEY_HEADS * KEY_DIM] * 2 + [HEADS * VALUE_DIM], -1)
    q, k = (part.unflatten(-1, (KEY_HEADS, KEY_DIM)) for part in (q, k))
    form = "bounded" if "lower_bound" in options else "raw"
    out = plain_rule(q, k, v.reshape(z.shape), g, beta, gate_form=form, l2norm=True, **options)[0]
    return plain_norm("rms_norm", out, norm_weight, gate=z, gate_mode="silu", eps=1e-6)


def gradients(run, given, **options):
    leaves = {name: x.detach().requires_grad_() for name, x in given.items()}
    out = run(**leaves, **options)
    weights = torch.arange(out.numel(), device=out.device).sin().bfloat16().view_as(out)
    return [out, *torch.autograd.grad((out * weights).sum(), [*leaves.values()])]


@pytest.mark.parametrize("options", [{}, {"lower_bound": -5.0}], ids=["heads", "channels"])
def test_packed_documents_do_not_see_each_other(device, options):
    given = draw(device, 80, decays=[KEY_DIM] * len(options))
    options = options | {"cu_seqlens": torch.tensor([0, 2, 2, 70, 77], device=device)}
    got = gradients(layer, given, **options)
    exact = gradients(plain_layer, {name: x.double() for name, x in given.items()}, **options)
    # Each of the three ops rounds its results and its gradients.
    assert all(distance(a.detach(), b.detach()) < 0.02 for a, b in zip(got, exact, strict=True))
    assert not any(rows[77:].any() for rows in got[:5])


def test_a_trainer_and_an_engine_agree_bit_for_bit(device):
    given = draw(device, 2, 70)
    pools = {"pool": torch.zeros(2, HEADS, VALUE_DIM, KEY_DIM, device=device)}
    pools["windows"] = given["x"].new_zeros(2, CHANNELS, 3)
    assert torch.equal(gradients(layer, given)[0], lathe.gated_delta_layer(**given, **pools))


def test_states_carry_gradients_from_one_call_to_the_next(device):
    given = draw(device, 1, 70)

    def rule(x, g, beta, cuts, **_):
        window, state = x.new_zeros(1, CHANNELS, 3), x.new_zeros(1, HEADS, 24, 24).float()
        outs, filters = [], given["conv_weight"]
        for rows, g_part, beta_part in zip(
            *(t.tensor_split(cuts, 1) for t in (x, g, beta)), strict=True
        ):
            mixed = lathe.causal_conv1d(rows, filters, initial_state=window, final_state=window)
            q, k, v = mixed[..., : 8 * 24].unflatten(-1, (8, 24)).split([2, 2, 4], -2)
            gates = (-g_part.abs() / 30, beta_part.sigmoid())
            outs.append(
                lathe.gated_delta_prefill(
                    q, k, v, *gates, l2norm=True, initial_state=state, final_state=state
                )
            )
        return torch.cat(outs, 1)

    inputs = {name: given[name] for name in ("x", "g", "beta")}
    whole, cut = (gradients(rule, inputs, cuts=cuts) for cuts in ([], [1, 40]))
    assert all(distance(a.detach(), b.detach()) < 0.01 for a, b in zip(cut, whole, strict=True))


def compiled(run):
    return torch.compile(
        run, fullgraph=True, backend="inductor" if torch.cuda.is_available() else "aot_eager"
    )


def with_autocast(run):
    return torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16)(run)


def checkpointed(run):
    return lambda **given: checkpoint(lambda: run(**given), use_reentrant=False)


def site(**given):
    streams, post, comb, out = lathe.mhc_fused(**given)
    return lathe.mhc_head(lathe.mhc_post(streams, out, post, comb), pre_form="mean")


def runs(device):
    return [(layer, draw(device, 2, 35)), (site, test_mhc_gradients.draw(device, "mhc_fused"))]


@pytest.mark.parametrize("wrap", [compiled, with_autocast, checkpointed])
def test_wrappers_change_no_bit(device, wrap):
    for run, given in runs(device):
        assert all(map(torch.equal, gradients(wrap(run), given), gradients(run, given)))


@pytest.mark.gpu
def test_both_passes_replay_in_a_graph(device):
    for run, given in runs(device):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda.synchronize()
            gradients(run, given)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                results = gradients(run, given)
            given["x"].neg_()
            graph.replay()
            assert all(map(torch.equal, results, gradients(run, given)))


@pytest.mark.gpu
def test_memory_of_a_long_sequence(device):
    shapes = [(16, 128), (16, 128), (32, 128), (32,), (32,), (32, 128)]
    *inputs, dout = (torch.rand(1, 8192, *shape, device=device).bfloat16() for shape in shapes)
    inputs[3].neg_()
    inputs = [x.requires_grad_() for x in inputs]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = lathe.gated_delta_prefill(*inputs, l2norm=True)
    assert torch.cuda.memory_allocated() - before == out.nbytes
    out.backward(dout)
    peak = torch.cuda.max_memory_allocated() - before
    print(f"The two passes took {peak / 1e6:.0f} MB beside the inputs.")
    assert peak < 600e6


def test_what_has_no_gradient_is_refused(device):
    given = draw(device, 1, 5)
    given["x"].requires_grad_()
    windows, pool = (
        given["x"].new_zeros(1, CHANNELS, 3),
        torch.zeros(1, HEADS, VALUE_DIM, KEY_DIM, device=device),
    )
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    rows = given | {name: given[name][0] for name in ("x", "z", "g", "beta")}
    for call, cause in [
        (lambda: layer(**rows), "x must be .* or come with cu_seqlens"),
        (lambda: lathe.gated_delta_layer(**given, windows=windows, pool=pool), "leave out windows"),
        (lambda: layer(**given, indices=slots), "indices needs windows and pool"),
        (lambda: lathe.gated_delta_layer(**given), "give key_dim"),
        (
            lambda: lathe.causal_conv1d(
                given["x"], given["conv_weight"], pool=windows, indices=slots
            ),
            "pool has no gradient",
        ),
    ]:
        with pytest.raises(lathe.ArgumentError, match=cause):
            call()
