"""Prefill in chunks with a decay for each key channel, against float64."""

import itertools

import pytest

import lathe

torch = pytest.importorskip("torch")

from tests.python import emulation  # noqa: E402
from tests.python.test_channel_decay import draw, in_float64  # noqa: E402
from tests.python.test_replay import distance  # noqa: E402

WIDE = (1, 128, 128)
NARROW = (2, 40, 24)


def run(rows, state, op=lathe.gated_delta_prefill, l2norm=True, **options):
    room = torch.full((*rows[2].shape[:-1], rows[2].shape[-1] + 8), torch.nan).to(rows[2])
    final = torch.full_like(state, torch.nan)
    op(*rows, l2norm=l2norm, initial_state=state, final_state=final, out=room[..., :-8], **options)
    assert room[..., -8:].isnan().all()
    return room[..., :-8], final


def whole_states():
    """The config for many sequences."""
    return "groups=2,prepared=0" if lathe.doctor()["gpus"][0]["target"] == "sm_90" else None


def check(rows, state, given=None, in_chunks=True, **options):
    """Each head of each sequence on its own. Chunks are never as precise as fp32."""
    out, final = run(given or rows, state, **options)
    exact_out, exact_final = in_float64(rows, state)
    for n, head in torch.cartesian_prod(*map(torch.arange, state.shape[:2])):
        assert distance(out[n, :, head], exact_out[n, :, head]) < 0.005
        assert 1e-5 * in_chunks <= distance(final[n, head], exact_final[n, head]) < 0.005


@pytest.mark.parametrize("config", [None, "prepared=1", "wgmma=0,groups=1"])
@pytest.mark.parametrize(("sizes", "length"), [(WIDE, 150), (NARROW, 64), (NARROW, 7)], ids=str)
def test_the_rule(device, sizes, length, config):
    rows, state = draw(device, (2, length), *sizes)
    rows[3] *= torch.rand(sizes[1], device=device) ** 4
    check(rows, state, config=config)


@pytest.mark.parametrize("beside", [None, -1e-4])
@pytest.mark.parametrize("gate", [0, -0.74, -5, -6.2, -2661, -torch.inf])
def test_any_gate_stays_in_chunks(device, gate, beside):
    rows, state = draw(device, (1, 130), *WIDE)
    rows[3][:] = gate
    if beside:
        rows[3][..., ::2] = beside
    check(rows, state, config=whole_states())


def test_gates_that_close_at_random_tokens(device):
    rows, state = draw(device, (1, 192), *WIDE)
    rows[3] /= 100
    rows[3][0, torch.rand(192) < 0.1] = rows[3][0, -1] = -torch.inf
    check(rows, state)


@pytest.mark.parametrize("form", ["linear", "raw", "bounded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_gate_forms(device, form, dtype):
    (*tokens, g, beta), state = draw(device, (1, 80), *NARROW)
    if form == "linear":
        a, b, options = g.exp().to(dtype), beta, {}
        g = a.double().log()
    else:
        a, b = torch.randn_like(g).to(dtype), torch.randn_like(beta)
        a[0, 40, :, :4] = torch.tensor([-torch.inf, -6e4, 6e4, 100])
        rate, bias = torch.randn(2, device=device), 3 * torch.randn(2, 40, device=device) - 4
        options = {"A_log": rate, "dt_bias": bias.to(dtype).flatten()}
        shifted, rate = a.double() + bias.to(dtype), rate.double().exp()[:, None]
        g, beta = -rate * torch.nn.functional.softplus(shifted), b.double().sigmoid()
        if form == "bounded":
            g, options["lower_bound"] = -5 * (rate * shifted).sigmoid(), -5
    check([*tokens, g, beta], state, [*tokens, a, b], gate_form=form, **options)


@pytest.mark.parametrize("period", [1, 8, 50])
def test_repeated_keys_that_barely_decay(device, period):
    length = 1024 if emulation.active() else 16384
    (q, k, v, g, beta), state = draw(device, (1, length), *WIDE)
    k = k[:, torch.arange(length) % period]
    a, b = torch.full_like(g, -12), torch.full_like(beta, 8)
    rows = [q, k, v, -5 * a.double().sigmoid(), b.double().sigmoid()]
    form = {"gate_form": "bounded", "lower_bound": -5, "A_log": torch.zeros(1, device=device)}
    check(rows, 0 * state, [q, k, v, a, b], in_chunks=False, **form)


@pytest.mark.parametrize("gate", [-torch.inf, -5, 0])
@pytest.mark.parametrize("first", [7, 64, 100])
def test_later_tokens_leave_earlier_bits_alone(device, first, gate):
    rows, state = draw(device, (1, 140), *WIDE)
    before, _ = run(rows, state)
    for tensor, other in zip(rows, draw(device, (1, 140), *WIDE)[0], strict=True):
        tensor[:, first:] = other[:, first:]
    rows[3][:, first:] = gate
    after, _ = run(rows, state)
    assert torch.equal(before[:, :first], after[:, :first])
    assert not torch.equal(before[:, first], after[:, first])


@pytest.mark.parametrize("size", [0, 0.01, 100])
def test_later_values_of_another_size_leave_earlier_bits_alone(device, size):
    rows, state = draw(device, (1, 128), *WIDE)
    before, _ = run(rows, state)
    rows[2][:, 100:] *= size
    assert torch.equal(before[:, :100], run(rows, state)[0][:, :100])


FACTORS = [0, 1e-9, 1e-3, -1, 5, 300, 1e4, 1e6, 1e30, torch.inf, torch.nan]


@pytest.mark.parametrize("l2norm", [False, True])
@pytest.mark.parametrize("config", [None, "prepared=1", "wgmma=0,groups=1"])
def test_no_later_input_changes_earlier_bits(device, config, l2norm):
    """Each sequence has one input changed by one factor, from a token of its own on."""
    changes = list(itertools.product(range(5), FACTORS))
    sizes, repeats = (NARROW, 1) if emulation.active() else (WIDE, 20)
    rows, state = draw(device, (len(changes) * repeats, 80), 1, *sizes[1:])
    rows[:2] = (torch.nn.functional.normalize(x, dim=-1) for x in rows[:2])
    state[torch.rand(len(state)) < 0.5] = 0
    before, _ = run(rows, state, l2norm=l2norm, config=config)
    firsts = torch.randint(2, 80, (len(state),)).tolist()
    for n, (first, (which, factor)) in enumerate(zip(firsts, itertools.cycle(changes))):
        rows[which][n, first:] *= factor
    after, _ = run(rows, state, l2norm=l2norm, config=config)
    for n, (first, change) in enumerate(zip(firsts, itertools.cycle(changes))):
        assert torch.equal(before[n, :first], after[n, :first]), (change, first)

    # Nothing that was kept from the earlier tokens is hidden from the later ones.
    decoded = run(rows, state, lathe.gated_delta_decode, l2norm=l2norm)[0].flatten(1).double()
    after = after.flatten(1).double()
    assert torch.equal(after.isfinite(), decoded.isfinite())
    sound = decoded.isfinite().all(1)
    assert ((after - decoded).norm(dim=1) <= 0.007 * decoded.norm(dim=1))[sound].all()


@pytest.mark.parametrize("later", [1, 0])
def test_a_first_output_that_cancels_is_mended_only_where_it_matters(device, later):
    """Its q is all but across its k, and the second token sends the head down the path in fp32."""
    rows, state = draw(device, (1, 70), *WIDE)
    q, k = (x[0, 0, 0].float() for x in rows[:2])
    rows[0][0, 0, 0] = q - (q @ k / (k @ k) - 2e-4) * k
    before, _ = run(rows, 0 * state)
    rows[0][:, 1:] *= later
    rows[3][:, 1:] = 0.01
    after, _ = run(rows, 0 * state)
    exact, _ = in_float64(rows, 0 * state)
    assert distance(before[:, 0], exact[:, 0]) > 0.01 and distance(after, exact) < 0.005
    assert torch.equal(before[:, 0], after[:, 0]) == bool(later)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_leading_zeros_leave_values_of_any_size_in_chunks(device, size):
    rows, state = draw(device, (1, 150), *WIDE)
    rows[2] *= size
    rows[2][:, :70] = 0
    check(rows, 0 * state)


def repeat_a_key(q, k, v, g, beta):
    k[:], g[:], beta[:] = k[:, :1].clone(), -3e-5, 2


def pad_with_zeros(q, k, v, g, beta):
    v[:], g[:] = 0, -5


def leap(q, k, v, g, beta):
    v[:, 64:] *= 1e9


def end_in_nan(q, k, v, g, beta):
    g[:, 64:] = torch.nan


@pytest.mark.parametrize("change", [repeat_a_key, pad_with_zeros, leap, end_in_nan])
@pytest.mark.parametrize(("first", "gate"), [(1, -5), (70, -0.01), (99, -5)])
def test_later_tokens_that_need_fp32_leave_earlier_bits_alone(device, change, first, gate):
    rows, state = draw(device, (1, 260), *WIDE)
    rows[3][:], state = gate, state * (first > 1)
    before, _ = run(rows, state)
    change(*(tensor[:, first:] for tensor in rows))
    after, final = run(rows, state)
    assert torch.equal(before[:, :first], after[:, :first])
    exact = in_float64(rows, state)[0]
    sound = slice(first + 64 if change is end_in_nan else None)
    assert distance(after[:, sound], exact[:, sound]) < 0.005
    # Only the path in fp32 is this close.
    decoded = run(rows, state, lathe.gated_delta_decode)[1].nan_to_num().double()
    assert (final.nan_to_num() - decoded).norm() <= 1e-4 * decoded.norm()


def test_a_long_sequence_is_cut_unless_it_is_batch_invariant(device):
    rows, state = draw(device, (2, 1100), 1, 40, 24)
    rows[3] *= torch.rand(40, device=device) ** 8
    rows[4] /= 16
    check(rows, state)
    alone = run([row[:1] for row in rows], state[:1], batch_invariant=True)[0]
    assert torch.equal(run(rows, state, batch_invariant=True)[0][:1], alone)
    assert not torch.equal(run(rows, state)[0][:1], alone)


def test_chunks_that_are_prepared_for_summaries_alone(device):
    rows, state = draw(device, (1, 1100), *NARROW)
    rows[3] *= torch.rand(40, device=device) ** 8
    rows[3][:, :, 1] = -1  # this head's summaries stop early
    rows[4] /= 16
    check(rows, state, config="prepared=0,split=1")
    cut, whole = (run(rows, state, config=f"prepared=0,split={split}")[0] for split in (1, 0))
    assert not torch.equal(cut, whole)


def test_a_summary_stops_at_a_chunk_that_forgets_all(device):
    # On a card with 99 KB, such a summary has one stage, and each chunk replaces the last.
    rows, state = draw(device, (1, 1088), 1, 128, 64)
    rows[3] /= 100
    rows[3][:, torch.arange(1088) // 64 % 3 == 2] = -5
    check(rows, state, config="prepared=1,split=1")


def test_a_pool_with_brief_sequences_padding_and_a_checkpoint(device):
    rows, _ = draw(device, (1, 109), *NARROW)
    pool = torch.randn(5, 2, 24, 40, device=device)
    first = pool.clone()
    batch = {"cu_seqlens": [0, 2, 9, 109], "indices": [3, -1, 1]}
    batch |= {"checkpoint_offsets": [0, 0, 64], "checkpoint_indices": [0, 0, 4]}
    batch = {name: torch.tensor(values, device=device) for name, values in batch.items()}
    out = lathe.gated_delta_prefill(*(row[0] for row in rows), l2norm=True, pool=pool, **batch)
    for span, source, slot in [(slice(0, 2), 3, 3), (slice(9, 109), 1, 1), (slice(9, 73), 1, 4)]:
        exact, final = in_float64([row[:, span] for row in rows], first[source, None])
        assert distance(out[span], exact[0]) < 0.005 and distance(pool[slot], final[0]) < 0.005
    assert not out[2:9].any() and torch.equal(pool[[0, 2]], first[[0, 2]])
