"""Checks and times one case. docs/performance.md describes the method."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor

import lathe
from bench.case import Call, Case, Inputs

LEAST_CALLS = 8
REPLAYS = 15
# Seconds. Just after several GB have been freed, kernels take up to 15% longer. A capture frees
# PyTorch's cached memory, so the rest follows each one.
REST = 0.3
SHORT_CALL = 15  # microseconds, below which lathe's call is also timed behind a product
INNER_SIZE = 256
FP8_ROUNDING = 0.03  # which is 2.6% on average


@cache
def _stream() -> torch.Stream:
    """Autograd runs a backward on the stream of its forward, and the default one cannot capture.

    All cases share it, since launches on many streams would change the times of later cases.
    """
    return torch.Stream("cuda")


def _microseconds(calls: Sequence[Call]) -> float:
    rounds = -(-LEAST_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        # Kept, so that no call writes where the last one wrote, which would still be in L2.
        outputs = [call() for _ in range(rounds) for call in calls]
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    time.sleep(REST)
    times = []
    for _ in range(REPLAYS):
        graph.replay()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1000 / len(outputs))
    return float(statistics.median(times))


def _behind_products(calls: Sequence[Call], activations: Sequence[Tensor]) -> float:
    """The time of a matrix product that writes a call's input and of that call, less the former."""
    targets = [tensor.view(-1, tensor.shape[-1]) for tensor in activations]
    (rows, columns), kept = targets[0].shape, [target.clone() for target in targets]
    left = targets[0].new_empty(rows, INNER_SIZE).normal_()
    right = targets[0].new_empty(INNER_SIZE, columns).normal_(0, INNER_SIZE**-0.5)

    def product(target: Tensor) -> Call:
        return lambda: (torch.mm(left, right, out=target),)

    def pair(target: Tensor, call: Call) -> Call:
        return lambda: (*product(target)(), *call())

    product(targets[0])()  # cuBLAS cannot start up in a capture
    both = _microseconds([pair(*each) for each in zip(targets, calls, strict=True)])
    alone = _microseconds([product(target) for target in targets])
    for target, values in zip(targets, kept, strict=True):
        target.copy_(values)
    return both - alone


def _host_microseconds(call: Call) -> float:
    """In bursts that are short enough for the GPU's queue."""
    bursts = []
    for _ in range(100):
        start = time.perf_counter()
        for _ in range(100):
            call()
        bursts.append((time.perf_counter() - start) * 1e4)
        torch.cuda.synchronize()
    return statistics.median(bursts)


def _contend(
    bind: Callable[[Inputs], Call],
    sets: Sequence[Inputs],
    expected: Sequence[Tensor],
    host: bool,
    activation: str | None,
) -> dict[str, Any]:
    calls = [bind(inputs) for inputs in sets]
    outputs = calls[0]()
    pairs = zip(outputs, expected, strict=True)
    errors = [
        ((got.double() - exact).norm() / exact.norm()).nan_to_num(1).item() for got, exact in pairs
    ]
    error = max(errors)
    # Two roundings, as some make; and for the wide types, the error of long sums.
    usual = max(torch.finfo(outputs[0].dtype).eps, 1e-5)
    limits = [FP8_ROUNDING if got.dtype == torch.float8_e4m3fn else usual for got in outputs]
    if any(found > limit for found, limit in zip(errors, limits, strict=True)):
        return {"failed": f"wrong result, with a relative error of {error:.2g}"}
    result = {"us": round(_microseconds(calls), 3), "error": float(f"{error:.3g}")}
    if activation is not None and activation in sets[0]:
        written = [inputs[activation] for inputs in sets]
        result["after_gemm_us"] = round(_behind_products(calls, written), 3)
    return result | ({"host_us": round(_host_microseconds(calls[0]), 2)} if host else {})


def floors_of(cases: Sequence[Case]) -> list[dict[str, Any]]:
    """In another process: once one has called `lathe.bench`, its short kernels take longer."""
    bench = partial(lathe.bench, device=torch.cuda.current_device())
    with ProcessPoolExecutor(1, get_context("spawn")) as child:

        def floor_of(case: Case) -> dict[str, Any]:
            problems: list[Any] = [*filter(None, (case.problem, case.forward_problem))]
            floors = [child.submit(bench, **problem).result() for problem in problems]
            return floors[0] | {key: sum(f[key] for f in floors) for key in ("floor_us", "bytes")}

        return [*map(floor_of, cases)]


def measure(case: Case, contenders: Sequence[str], floor: dict[str, Any]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    activation = case.activation if floor["us"] < SHORT_CALL else None
    with _stream():
        sets = [case.make_inputs() for _ in range(floor["sets"])]
        expected = case.reference(sets[0])
        for name in filter(case.contenders.__contains__, contenders):
            try:
                # Host time shows only where the GPU keeps ahead of it.
                host = floor["bytes"] <= 1 << 16
                results[name] = _contend(case.contenders[name], sets, expected, host, activation)
            except ImportError as error:
                results[name] = {"skipped": str(error)}
            except Exception as error:  # a peer may refuse a shape in any way
                results[name] = {"failed": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
    del sets, expected
    torch.cuda.empty_cache()
    return {
        "op": case.op,
        "shape": case.shape,
        "bytes": floor["bytes"],
        "floor_us": round(floor["floor_us"], 3),
        "results": results,
    }
