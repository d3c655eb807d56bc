"""What the tests of both engines share."""

from contextlib import contextmanager
from unittest import mock

import torch

import lathe
from bench.engines import DEVICE, without_plugin

ON_GPU = DEVICE == "cuda"
# Triton's interpreter lacks bf16.
DTYPE = torch.bfloat16 if ON_GPU else torch.float16
HIDDEN = 256
MODEL = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": str(DTYPE).removeprefix("torch."),
    "mamba_ssm_dtype": "float32",
    "hidden_size": HIDDEN,
    "head_dim": 64,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 16 if ON_GPU else 1,
    "linear_num_value_heads": 32 if ON_GPU else 2,
    "linear_key_head_dim": 128 if ON_GPU else 32,
    "linear_value_head_dim": 128 if ON_GPU else 32,
}


def normal(*shape, dtype=DTYPE):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def assert_rows_close(got, expected, tolerance):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    got, expected = got.double().flatten(1), expected.double().flatten(1)
    assert ((got - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@contextmanager
def launches():
    """Gives the ops that lathe is called for meanwhile."""
    ops = []
    real = lathe._native.launch

    def launch(op, *rest):
        ops.append(op)
        return real(op, *rest)

    with mock.patch.object(lathe._native, "launch", launch):
        yield ops


def assert_as_the_engine(run, pools, ops, tolerance=0.015):
    """`run` gives a tensor or several, and may change the pools. lathe must run just these ops."""
    before = [pool.clone() for pool in pools]

    def outcome():
        for pool, start in zip(pools, before, strict=True):
            pool.copy_(start)
        results = run()
        results = [results] if isinstance(results, torch.Tensor) else results
        return [tensor.clone() for tensor in (*results, *pools)]

    with without_plugin():
        expected = outcome()
    outcome()  # with any comparison at start-up
    with launches() as launched:
        got = outcome()
    assert launched == ops
    for ours, theirs in zip(got, expected, strict=True):
        assert_rows_close(ours, theirs, tolerance)


def assert_bake_is_exact(plugin, engine, start, serve):
    """`start` is all that runs before graphs are captured."""
    manifest = lathe.model_manifest(MODEL, engine=engine)
    baked = {entry["key"] for entry in lathe.warmup(manifest)["entries"]}
    plugin._verdicts.clear()
    lathe.configure(jit=False)
    try:
        with mock.patch.object(lathe, "prepare", wraps=lathe.prepare) as prepare:
            start()
        loaded = lathe.counters().disk_hits
        serve()
        assert lathe.counters().disk_hits == loaded and not plugin.said
        wanted = [entry for call in prepare.call_args_list for entry in call.args[0]]
        assert {entry["key"] for entry in lathe.warmup(wanted)["entries"]} == baked
    finally:
        lathe.configure()


def without_checkpoints(op):
    """A lathe that has fallen behind its engine."""
    real = getattr(lathe, op)

    def wrong(*values, checkpoint_offsets=None, checkpoint_indices=None, **options):
        return real(*values, **options)

    return mock.patch.object(lathe, op, wrong)


def with_wrong_gate():
    """A fused layer whose norm has another gate than the engine's."""
    real = lathe.gated_delta_layer
    return mock.patch.object(
        lathe, "gated_delta_layer", lambda x, z, *rest, **options: real(x, -z, *rest, **options)
    )


def captured(run):
    """Returns a function that replays `run`, and gives its result."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    return lambda: (graph.replay(), result)[1]


def site(dtype, tokens=5, streams=4):
    """The tensors of an mHC call."""
    mixes, wide = streams * (streams + 2), torch.float32
    return {
        "x": normal(tokens, HIDDEN, dtype=dtype),
        "residual": normal(tokens, streams, HIDDEN, dtype=dtype),
        "post_layer_mix": normal(tokens, streams, 1, dtype=wide),
        "comb_res_mix": normal(tokens, streams, streams, dtype=wide),
        "fn": normal(mixes, streams * HIDDEN, dtype=wide) / 32,
        "hc_scale": normal(3, dtype=wide),
        "hc_base": normal(mixes, dtype=wide),
    }
