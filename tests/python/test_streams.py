"""Calls keep their stream's order, and their memory lives as long as their kernels."""

import contextlib

import numpy as np
import pytest

import lathe

torch = pytest.importorskip("torch")

from bench.mhc import draw  # noqa: E402

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def held_up(stream):
    """Keeps the stream busy until the block ends, which fails if anything in it waited for that."""
    passed = torch.cuda.Event()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2 * 10**9)
        passed.record()
    yield
    assert not passed.query()
    torch.cuda.synchronize()


def calls():
    """One of each kind that has a workspace."""
    logits, x = torch.randn(64, 151936, device="cuda"), torch.randn(300, 512, device="cuda")
    rstd, site = x[:, 0].abs(), draw(7, 4096, torch.bfloat16, "cuda")
    q = torch.randn(1, 600, 2, 64, device="cuda", dtype=torch.bfloat16)
    return [
        lambda **stream: lathe.log_softmax_topk(logits, 8, **stream),
        lambda **stream: lathe.rms_norm_backward(x, x, rstd, x[0], **stream)[:2],
        lambda **stream: lathe.rms_norm(x, residual=x, **stream),
        lambda **stream: lathe.mhc_fused(**site, **stream),
        lambda **stream: [lathe.gated_delta_prefill(q, q, q, l2norm=True, **stream)],
    ]


def bystanders(full):
    return [full(size) for size in (128, 4096, 2**16, 2**18) for _ in range(24)]


@pytest.mark.parametrize("late", ["the call", "its neighbours"])
def test_a_call_on_another_stream_shares_no_memory_with_the_current_one(late):
    side, current = torch.cuda.Stream(), torch.cuda.Stream()

    def sevens(size):
        return torch.full((size,), 7, dtype=torch.int32, device="cuda")

    with torch.cuda.stream(current):
        every_call = calls()
        expected = [call() for call in every_call]

        def run():
            # These are freed at once, while their kernels may still be queued.
            sums = [tensor.sum() for tensor in bystanders(sevens)]
            results = [call(stream=side.cuda_stream) for call in every_call]
            return sums, results, bystanders(sevens)

        run()  # loads every kernel, which would wait
        torch.cuda.synchronize()
        with held_up(side if late == "the call" else current):
            sums, results, later = run()
        assert all((t == 7).all() and s == 7 * len(t) for t, s in zip(later, sums, strict=True))
        for got, wanted in zip(results, expected, strict=True):
            assert all(map(torch.equal, got, wanted))


def test_cupys_workspace_outlives_a_call_on_another_stream():
    cupy = pytest.importorskip("cupy")
    logits, side = cupy.random.rand(64, 151936, dtype=np.float32), torch.cuda.Stream()
    expected = lathe.log_softmax_topk(logits, 8)

    def run():
        results = lathe.log_softmax_topk(logits, 8, stream=side.cuda_stream)
        return results, bystanders(lambda size: cupy.full(size, 7, np.int32))

    run()
    torch.cuda.synchronize()
    with held_up(side):
        results, later = run()
    assert all((array == 7).all() for array in later) and (results[1] == expected[1]).all()


def test_jax_reads_finished_results_and_its_arrays_are_not_written(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    values = np.random.default_rng(0).standard_normal((32768, 256), dtype=np.float32)
    x = jnp.asarray(values).block_until_ready()
    first = lathe.rms_norm(x)
    torch.cuda._sleep(10**8)
    second = lathe.rms_norm(x)
    expected = values / np.sqrt((values**2).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(np.asarray(second), expected, atol=1e-4)
    with pytest.raises(lathe.ArgumentError, match="out is an immutable array"):
        lathe.rms_norm(x, out=first)


def test_a_green_context_keeps_its_streams_order():
    green = torch.cuda.green_contexts.GreenContext.create(32, 0)
    site = draw(64, 4096, torch.bfloat16, "cuda")
    source = site["residual"].clone()
    expected = lathe.mhc_fused(**site)[0]
    torch.cuda.synchronize()
    green.set_context()
    try:
        for _ in range(2):
            site["residual"].zero_()
            torch.cuda._sleep(10**8)
            site["residual"].copy_(source)
            got = lathe.mhc_fused(**site)[0]
            torch.cuda.current_stream().synchronize()
    finally:
        green.pop_context()
    assert torch.equal(got, expected)


def calls_whose_blocks_cooperate():
    def normal(*shape):
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    def prefill(sequences, length, heads):
        q, k, v = (normal(sequences, length, heads, 128) for _ in range(3))
        g, beta = -normal(sequences, length, heads).abs() / 100, normal(sequences, length, heads)
        return lambda: lathe.gated_delta_prefill(q, k, v, g, beta.sigmoid(), l2norm=True)

    def layer(sequences):
        rows = [normal(sequences, *shape) for shape in ((8192,), (32, 128), (32,), (32,))]
        weights = {"conv_weight": normal(8192, 4), "A_log": normal(32), "norm_weight": normal(128)}
        windows, pool = normal(sequences, 8192, 3), normal(sequences, 32, 128, 128).float()
        return lambda: lathe.gated_delta_layer(
            *rows, **weights, windows=windows.clone(), pool=pool.clone()
        )

    def mhc(tokens, hidden):
        site = draw(tokens, hidden, torch.bfloat16, "cuda")
        return lambda: lathe.mhc_fused(**site)[3]

    def mhc_backward(hidden):
        site = draw(200, hidden, torch.bfloat16, "cuda")
        site["projection"] = torch.empty(200, 25, device="cuda")
        streams, _, _, out = lathe.mhc_fused(**site)
        site |= {"residual_out": streams, "dout": torch.randn_like(out)}
        return lambda: lathe.mhc_fused_backward(**site)["weight"]

    x, rstd = normal(3, 131072), torch.ones(3, device="cuda")
    return [
        *(prefill(*sizes) for sizes in ((1, 8192, 4), (1, 2048, 32), (3, 1500, 32))),
        *(layer(sequences) for sequences in (1, 16)),
        *(mhc(*sizes) for sizes in ((64, 4096), (2048, 7168))),
        *map(mhc_backward, (2048, 4096)),
        lambda: lathe.rms_norm(x),
        lambda: lathe.rms_norm_backward(x, x, rstd, x[0])[0],
    ]


@pytest.mark.parametrize("sms", [8, 16])
def test_no_blocks_wait_for_ever_on_a_few_sms(sms):
    calls = calls_whose_blocks_cooperate()
    expected = [call().float() for call in calls]
    green = torch.cuda.green_contexts.GreenContext.create(sms, 0)
    torch.cuda.synchronize()
    green.set_context()
    try:
        results = [call() for call in calls]
        torch.cuda.current_stream().synchronize()
    finally:
        green.pop_context()
    for got, wanted in zip(results, expected, strict=True):
        assert (got - wanted).norm() < 0.005 * wanted.norm()


def test_beam_search_never_waits():
    logits = torch.randn(2, 4, 97, device="cuda")

    def run():
        search = lathe.BeamSearch(3, 4, 16, positions=20, end_ids=[0, 7], prompt_lengths=[1, 2, 3])
        search.reset([1], length_penalty=[0.6], max_new_tokens=torch.tensor(5))
        search.step(logits, [2, 1])
        search.finalize([1])

    run()
    torch.cuda.synchronize()
    with held_up(torch.cuda.current_stream()):
        run()
