"""Random data for one head of the delta rule, from ordinary to very odd, and its float64 result."""

import torch
from torch.nn.functional import normalize, silu, softplus

ORDINARY = {
    "keys": ["random", "silu"],
    "queries": ["random", "silu", "the keys"],
    "beta": ["uniform", "sigmoid", 1.0, 0.01, "doubled"],
    "g": [0.0, "weak", "medium", "raw", "resets"],
    "v": ["random", "silu", "wide rows"],
    "state": [0.0, 1.0],
    "q_size": [1.0],
    "k_size": [1.0],
    "v_size": [1.0, 1e-3, 100.0],
}
ODD = {
    "keys": ["one", "nearly one", "cone", "two", "eight", "sixteen", "one-hot", "every fourth"],
    "queries": ["across the keys", "across their mean", "one"],
    "beta": [1.2, 1.5, 1.7, 1.9, 1.97, 2.0, 2.05, -0.05, 1e-4, 1e-5, 3e-6, 1e-7, "tiny late"],
    "g": [0.003, 0.01, 1e-5, "either sign", "one reset"],
    "v": ["constant", "large early", "larger early", "huge early", "zero late"],
    "state": [10.0, 30.0, 1e3, 1e8, "unread"],
    "q_size": [1e-6, 1e-5, 1e-4, 1e-2, 1e3, 1e5],
    "k_size": [1e-5, 1e-3, 0.03, 0.3, 1.3, "long"],
    "v_size": [1e-25, 1e-12, 1e12, 1e25],
}


def draw_recipe(random, oddities):
    odd = random.sample(sorted(ODD), oddities)
    return {name: random.choice((ODD if name in odd else ORDINARY)[name]) for name in ODD}


def _keys(kind, length, size):
    keys, tokens = torch.randn(length, size), torch.arange(length)
    kinds = {
        "random": keys,
        "silu": silu(keys + torch.randn(size)),
        "one": keys[0 * tokens],
        "nearly one": keys[0] + 0.03 * keys,
        "cone": keys[0] + 0.3 * keys,
        "two": keys[tokens % 2],
        "eight": keys[tokens % 8],
        "sixteen": keys[tokens % 16],
        "one-hot": torch.eye(size)[tokens % min(size, 32)],
        "every fourth": keys[tokens * (tokens % 4 != 0)],
    }
    return normalize(kinds[kind], dim=-1)


def _queries(kind, k):
    if kind == "the keys":
        return k.roll(3, 0)
    if not kind.startswith("across"):
        return _keys(kind, *k.shape)
    unread = k if kind == "across the keys" else normalize(k.mean(0), dim=0)
    q = torch.randn_like(k)
    return normalize(q - (q * unread).sum(-1, keepdim=True) * unread, dim=-1)


def cook(recipe, length, size, value_size):
    """q, k, v, g, beta and the initial state, in fp32."""
    uniform, normal = torch.rand(length), torch.randn(length)
    early = torch.arange(length) < torch.randint(length, ())
    # A direction that neither q nor k has, if the recipe says so.
    unread = normalize(torch.randn(size), dim=0)
    k = _keys(recipe["keys"], length, size)
    q = _queries(recipe["queries"], k)
    state = torch.randn(value_size, size)
    if recipe["state"] == "unread":
        q, k = (x - (x @ unread)[:, None] * unread for x in (q, k))
        state = state + 10 ** (1 + 2 * torch.rand(())) * state[:, :1] * unread
    else:
        state *= recipe["state"]
    beta = {
        "uniform": uniform,
        "sigmoid": (2 * normal).sigmoid(),
        "doubled": 2 * normal.sigmoid(),
        "tiny late": torch.where(early, uniform, 1e-6),
    }.get(recipe["beta"], recipe["beta"]) * torch.ones(length)
    g = {
        "weak": -0.01 * torch.rand(length),
        "medium": -0.3 * torch.rand(length),
        "raw": -16 * torch.rand(()) * softplus(1 + torch.randn(length)),
        "resets": -1e4 * (torch.rand(length) < 0.01),
        "either sign": 0.1 * torch.randn(length),
        "one reset": -1e4 * (torch.arange(length) == early.sum()),
    }.get(recipe["g"], recipe["g"]) * torch.ones(length)
    v = torch.randn(length, value_size)
    factor = {"large early": 8.0, "larger early": 300.0, "huge early": 1e8}.get(recipe["v"], 1.0)
    v = {
        "silu": silu(2 * v + 2 * torch.randn(value_size)),
        "wide rows": v * (2 * torch.randn(value_size)).exp(),
        "constant": v[0].expand_as(v),
        "zero late": v * early[:, None],
    }.get(recipe["v"], v * torch.where(early, factor, 1.0)[:, None])
    k_size = recipe["k_size"]
    if k_size == "long":
        k_size, beta = 100.0, beta / 1e4
    v_size = recipe["v_size"]
    return q * recipe["q_size"], k * k_size, v * v_size, g, beta, state * v_size


def exact(q, k, v, g, beta, state, l2norm):
    """The outputs and the final state, token by token, for [sequences, length, heads, ...]."""
    q, k, v, g, beta, state = (x.double() for x in (q, k, v, g, beta, state))
    if l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    out = torch.empty_like(v)
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        u = beta[:, t, :, None] * (v[:, t] - (state @ k[:, t, :, :, None])[..., 0])
        state = state + u[..., None] * k[:, t, :, None]
        out[:, t] = (state @ q[:, t, :, :, None])[..., 0]
    return out * q.shape[-1] ** -0.5, state
