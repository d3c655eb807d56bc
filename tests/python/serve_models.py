"""Runs the ops of Qwen3-Next and DeepSeek-V4 at the token counts given, and prints the counters."""

import sys

import torch

import lathe
from bench import mhc
from bench.delta import exact_rule

CONFIGS = [{"model_type": kind, "dtype": "bfloat16"} for kind in ("qwen3_next", "deepseek_v4")]


def normal(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def assert_near(got, exact):
    assert (got - exact).norm() / exact.norm() < 0.005


def qwen3_next(sequences, length):
    x = normal(sequences, length, 2048)
    lathe.rms_norm(x, normal(2048), weight_offset=True)
    lathe.rms_norm(x, normal(2048), weight_offset=True, residual=x)
    lathe.rms_norm(x.view(-1, 8, 256), normal(256), weight_offset=True)
    window = normal(sequences, 8192, 3)
    mixed = lathe.causal_conv1d(
        normal(sequences, length, 8192), normal(8192, 4), silu=True, final_state=window
    )
    q, k, v = (mixed / 32).view(sequences, length, 64, 128).split([16, 16, 32], 2)
    g, beta = -torch.rand(2, sequences, length, 32, device="cuda") / 16
    state = torch.empty(sequences, 32, 128, 128, device="cuda")
    rule = lathe.gated_delta_decode if length == 1 else lathe.gated_delta_prefill
    out = rule(q, k, v, g, -beta, final_state=state)
    last = (part[-1:] for part in (q, k, v, g, -beta, torch.zeros_like(state)))
    assert_near(out[-1:], exact_rule(*last)[0])
    lathe.rms_norm(out, normal(128), gate=out)


def deepseek_v4(tokens):
    inputs = mhc.draw(tokens, 4096, torch.bfloat16)
    for got, exact in zip(lathe.mhc_fused(**inputs), mhc.exact_boundary(inputs), strict=True):
        assert_near(got, exact)
    residual, x, post, comb, fn, base, scale, weight = inputs.values()
    lathe.mhc_pre(lathe.mhc_post(residual, x, post, comb), fn, base, scale)
    lathe.mhc_head(residual, fn[:4], base[:4], scale[:1], weight)
    for width in (4096, 1024, 512, 128):
        lathe.rms_norm(x.view(-1, width), weight[:width])
    lathe.rms_norm(x.view(-1, 512))


if __name__ == "__main__":
    for count in map(int, sys.argv[1:]):
        for shape in {(1, count), (min(count, 512), 1), (min(count, 40), max(count // 40, 2))}:
            qwen3_next(*shape)
        deepseek_v4(count)
    print(f"served: {lathe.counters()}\n", end="")
