"""Wherever decode is within 0.005 of float64, prefill is too. Each sequence has data of its own."""

import random

import pytest

import lathe

torch = pytest.importorskip("torch")

from tests.python.rule_recipes import cook, draw_recipe, exact  # noqa: E402

BOUND = 0.005


def distance(got, wanted):
    """For each sequence. Not by norm(), whose squares would overflow."""
    got, wanted = got.double().flatten(1), wanted.double().flatten(1)
    size = wanted.abs().amax(1, keepdim=True).clamp_min(1e-300)
    error = ((got - wanted) / size).norm(dim=1) / (wanted / size).norm(dim=1).clamp_min(1)
    return error.nan_to_num(torch.inf)


def measure(device, recipes, length, size, l2norm, dtype=torch.bfloat16, together=None, **options):
    """Decode's errors, prefill's, and whether prefill went token by token as well."""
    parts = zip(*(cook(recipe, length, size, 64) for recipe in recipes), strict=True)
    q, k, v, g, beta, state = (torch.stack(part).to(device) for part in parts)
    inputs = [x[:, :, None] for x in (q.to(dtype), k.to(dtype), v.to(dtype), g, beta)]
    state = state[:, None]
    wanted = exact(*inputs, state, l2norm)

    def run(op, **options):
        final = state.clone()
        batches = zip(*(x.split(together or len(state)) for x in (*inputs, final)), strict=True)
        outs = [
            op(*batch, initial_state=own, final_state=own, l2norm=l2norm, **options)
            for *batch, own in batches
        ]
        return torch.cat(outs), final

    decoded, prefilled = run(lathe.gated_delta_decode), run(lathe.gated_delta_prefill, **options)
    errors = [torch.maximum(*map(distance, result, wanted)) for result in (decoded, prefilled)]
    # Rounding to fp16 on the way changes one output in twenty, or more.
    return *errors, (prefilled[0] != decoded[0]).flatten(1).float().mean(1) < 0.005


@pytest.mark.parametrize("l2norm", [False, True])
@pytest.mark.parametrize(
    ("length", "size", "dtype", "together"),
    [
        (40, 32, torch.bfloat16, None),
        (150, 64, torch.float16, None),
        (200, 128, torch.bfloat16, None),
        (1100, 64, torch.bfloat16, 1),  # alone, it is cut into segments
    ],
)
def test_odd_data_is_as_accurate_as_in_decode(device, length, size, dtype, together, l2norm):
    count = (400_000 if device == "cuda" else 6000) // length
    draws = random.Random(length + l2norm)
    recipes = [draw_recipe(draws, draws.randint(1, 3)) for _ in range(count)]
    options = {"config": "split=1"} if together else {}
    decode, prefill, _ = measure(device, recipes, length, size, l2norm, dtype, together, **options)
    judged = decode <= BOUND
    assert judged.sum() > count / 3
    wrong = (judged & (prefill > BOUND)).nonzero().flatten().tolist()
    assert not [(recipes[n], prefill[n].item()) for n in wrong]


def test_a_state_that_grows_where_q_does_not_look(device):
    blind = {"queries": "across their mean", "beta": 1e-3, "v": "constant", "state": 0.0}
    recipe = draw_recipe(random.Random(0), 0) | blind
    recipes = [recipe | {"keys": k, "g": g} for k in ("cone", "silu") for g in (0.0, "one reset")]
    decode, prefill, _ = measure(device, recipes, 900, 128, False, config="split=0")
    assert decode.max() <= BOUND and prefill.max() <= BOUND


def test_betas_whose_products_underflow_on_similar_keys(device):
    recipe = draw_recipe(random.Random(0), 0) | {"g": 0.0, "state": 0.0, "v": "wide rows"}
    betas = [1e-4 * 1.2**n for n in range(-3, 16)]
    recipes = [recipe | {"keys": keys, "beta": b} for keys in ("cone", "one") for b in betas]
    decode, prefill, _ = measure(device, recipes, 128, 32, False)
    assert decode.max() <= BOUND and prefill.max() <= BOUND


@pytest.mark.parametrize("l2norm", [False, True])
def test_ordinary_data_stays_on_the_tensor_cores(device, l2norm):
    length, count = (2000, 500) if device == "cuda" else (200, 30)
    draws = random.Random(l2norm)
    recipes = [draw_recipe(draws, 0) for _ in range(count)]
    _, prefill, by_token = measure(device, recipes, length, 128, l2norm)
    assert prefill.max() <= BOUND
    assert not [recipes[n] for n in by_token.nonzero().flatten().tolist()]
