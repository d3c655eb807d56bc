"""Users' own templates, from Python."""

import ctypes
import json

import pytest

import lathe

torch = pytest.importorskip("torch")

SOURCE = """#include "where.h"
struct Pair { int first; float second; };
extern "C" __global__ void mix(float* y, const unsigned char* x, const float* absent, int count,
                               long long wide, float factor, double small, Pair pair) {
  const int i = place();
  if (i >= count || absent != nullptr) return;
  y[i] = x[i] * factor + (wide >> 40) + small * 1e60 + pair.first * pair.second;
  if (SHIFTS) y[i] += SHIFT;
}"""
WHERE = "inline int place() { return blockIdx.x * WIDTH + threadIdx.x; }"
CONSTANTS = {"WIDTH": 32, "SHIFTS": True, "SHIFT": 0.25}


class Pair(ctypes.Structure):
    _fields_ = (("first", ctypes.c_int), ("second", ctypes.c_float))


@pytest.fixture
def mix(device):
    return lathe.Kernel(SOURCE, "mix", headers={"where.h": WHERE}, constants=CONSTANTS)


@pytest.fixture
def arguments(device):
    y = torch.full((96,), torch.nan, device=device)
    x = torch.randint(256, (96,), dtype=torch.uint8, device=device)
    return [y, x, None, 70, -3 << 40, 0.5, 2e-60, Pair(4, 1.5)]


def test_each_kind_of_argument_arrives(mix, arguments):
    mix(*arguments, grid=3, block=(32,))
    y, x = arguments[:2]
    torch.testing.assert_close(y[:70], x[:70] * 0.5 - 3 + 2 + 6 + 0.25)
    assert y[70:].isnan().all()


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (3, 1 << 32, "argument 3 does not fit its parameter of 4 bytes"),
        (3, "70", "argument 3 does not fit"),
        (3, None, "argument 3 has 8 bytes, its parameter 4"),
        (7, ctypes.c_int(1), "argument 7 has 4 bytes, its parameter 8"),
        (slice(7, None), [], "mix takes 8 arguments, got 7"),
        (slice(0, 2), [None, None], "one argument must be an array"),
    ],
)
def test_a_wrong_argument_is_named(mix, arguments, place, value, message):
    y, arguments[place] = arguments[0], value
    with pytest.raises(lathe.ArgumentError, match=message):
        mix(*arguments, grid=3, block=32)
    assert y.isnan().all()


def test_an_empty_grid_runs_nothing_and_wrong_ones_are_named(mix, arguments):
    mix(*arguments, grid=(3, 0), block=32)
    for sizes, message in (((-1, 32), "grid must be"), ((1, 2048), "block must have")):
        with pytest.raises(lathe.ArgumentError, match=message):
            mix(*arguments, grid=sizes[0], block=sizes[1])
    assert arguments[0].isnan().all()


def test_autograd_is_not_bypassed(mix, arguments):
    arguments[0].requires_grad_()
    with pytest.raises(lathe.ArgumentError, match="mix has no gradient"):
        mix(*arguments, grid=3, block=32)


def test_a_fault_in_the_template_is_named(device):
    with pytest.raises(lathe.Error, match="unknown_name"):
        lathe.Kernel('extern "C" __global__ void f(int* y) { *y = unknown_name; }', "f")
    with pytest.raises(lathe.ArgumentError, match="the constant N must be"):
        lathe.Kernel(SOURCE, "mix", constants={"N": "1; int x"})


def test_a_manifest_bakes_it(device, tmp_path):
    types = {"WIDTH": "int32", "SHIFTS": "bool", "SHIFT": "fp32"}
    template = {"entry": "mix", "text": SOURCE, "headers": [{"name": "where.h", "text": WHERE}]}
    template["constants"] = [
        {"name": n, "type": types[n], "value": v} for n, v in CONSTANTS.items()
    ]
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "templates": [template]}))
    try:
        lathe.configure(cache_dir=tmp_path / "cache", jit=False)
        lathe.warmup(tmp_path / "manifest.json")
        before = lathe.counters().disk_hits
        lathe.Kernel(SOURCE, "mix", headers={"where.h": WHERE}, constants=CONSTANTS)
        assert lathe.counters().disk_hits == before + 1
    finally:
        lathe.configure()
