"""DLPack arrays other than PyTorch's: CuPy's on a GPU, and a minimal kind under the emulator."""

import numpy as np
import pytest

import lathe
from tests.python import emulation

random = np.random.default_rng(0)


def put(values):
    if emulation.active():
        return emulation.Array(values.copy())
    return pytest.importorskip("cupy").asarray(values)


def get(array):
    return array.values if emulation.active() else array.get()


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def rms_unit(x):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def test_outputs_are_allocated_or_used_as_given():
    x, residual, weight = normal(5, 96), normal(5, 96), normal(96)
    y = lathe.rms_norm(put(x), put(weight))
    np.testing.assert_allclose(get(y), rms_unit(x) * weight, rtol=1e-6)

    hidden, stream = put(x), put(residual)
    results = lathe.rms_norm(hidden, put(weight), residual=stream, out=hidden, residual_out=stream)
    assert results[0] is hidden and results[1] is stream
    np.testing.assert_array_equal(get(stream), x + residual)
    np.testing.assert_allclose(get(hidden), rms_unit(x + residual) * weight, rtol=1e-6)


def test_backward_from_saved_statistics():
    x, dy, weight = normal(70, 96), normal(70, 96), normal(96)
    mean, variance = put(normal(70)), put(normal(70))
    lathe.layer_norm(put(x), put(weight), mean=mean, variance=variance)
    saved = (put(dy), put(x), mean, None, put(weight))
    dx, dweight, dbias = lathe.layer_norm_backward(*saved, variance=variance)

    x = x.astype(np.float64)
    rstd = 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    u, g = (x - x.mean(-1, keepdims=True)) * rstd, dy * weight
    expected = rstd * (g - g.mean(-1, keepdims=True) - u * (g * u).mean(-1, keepdims=True))
    np.testing.assert_allclose(get(dx), expected, atol=1e-5)
    np.testing.assert_allclose(get(dweight), (dy * u).sum(0), atol=2e-5)
    np.testing.assert_allclose(get(dbias), dy.sum(0, dtype=np.float64), atol=2e-5)

    skipped = lathe.layer_norm_backward(*saved, variance=variance, dx=False, dbias=False)
    assert skipped[0] is None and skipped[2] is None
    with pytest.raises(lathe.ArgumentError, match="workspace must have"):
        lathe.layer_norm_backward(*saved, variance=variance, workspace=put(normal(4)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"x": normal(4, 96)}, "rms_norm: x must be on a CUDA device, but is on the CPU"),
        (lambda: {"weight": normal(96)}, "weight must be on a CUDA device"),
        (lambda: {"x": [1.0]}, "x must be a tensor or another DLPack array"),
        (lambda: {"weight": 1e-6}, "weight must be a tensor or another DLPack array"),
        (lambda: {"weight": put(np.ones(96, np.int32))}, "weight must have the dtype .* got int32"),
        (lambda: {"weight": put(normal(95))}, r"weight must have the shape \[96\]"),
        (
            lambda: {"out": put(np.ones((4, 96)))},
            "out must be in fp64 if x is.* got fp64 beside fp32",
        ),
        (lambda: {"x": put(normal(*[1] * 9))}, "x has more than 8 axes"),
        (lambda: {"eps": -1}, "eps must be finite"),
        (lambda: {"eps": None}, "eps must be a float"),
        (lambda: {"axes": 9}, "axes must be from 1"),
        (lambda: {"axes": 2**40}, "axes must fit in 32 bits"),
        (lambda: {"axes": 0}, "axes must not be 0"),
        (lambda: {"gate_mode": "silu"}, "gate_mode needs a gate"),
        (lambda: {"rounding": "thrice"}, "rounding must be one of"),
        (lambda: {"stream": "default"}, "stream must be"),
    ],
)
def test_errors_name_the_argument(change, message):
    with pytest.raises(lathe.ArgumentError, match=message) as caught:
        lathe.rms_norm(**{"x": put(normal(4, 96)), "weight": put(normal(96)), **change()})
    assert isinstance(caught.value, ValueError) and caught.value.status == "invalid_argument"


def test_arrays_on_two_devices_are_refused():
    class OnAnotherGpu:
        def __dlpack_device__(self):
            return emulation.CUDA, 1

    with pytest.raises(lathe.ArgumentError, match="weight is on cuda:1, but x is on cuda:0"):
        lathe.rms_norm(put(normal(4, 96)), OnAnotherGpu())


class Foreign:
    """An array of a framework that lathe does not know, which exports as DLPack 1.0 does."""

    def __init__(self, array, flags=0):
        self.array, self.flags, self.shape = array, flags, array.shape
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream, max_version):
        capsule = self.array.__dlpack__(stream=stream, max_version=max_version)
        emulation.versioned_flags(capsule).value = self.flags
        return capsule


@pytest.mark.parametrize(("flags", "message"), [(1, "is read-only"), (2, "is exported as a copy")])
def test_an_array_that_must_not_be_written_is_only_read(flags, message):
    values = normal(4, 96)
    x, out = put(values), put(normal(4, 96))
    lathe.rms_norm(Foreign(x, flags), out=Foreign(out))
    np.testing.assert_allclose(get(out), rms_unit(values), rtol=1e-6)
    for op, arguments, name in [
        (lathe.rms_norm, (out,), "out"),
        (lathe.rms_norm_backward, (out, out, put(normal(4))), "dx"),
        (lathe.causal_conv1d, (out, put(normal(96, 2))), "out"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=f"{name} {message}"):
            op(*arguments, **{name: Foreign(x, flags)})
    np.testing.assert_array_equal(get(x), values)


def test_an_exporter_from_before_dlpack_1_is_served(device):
    import torch

    class Old:
        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack_device__(self):
            return emulation.CUDA, 0

        def __dlpack__(self, stream):
            return emulation.legacy_capsule(self.tensor)

    x, out = torch.randn(2, 4, 96, device=device)
    lathe.rms_norm(Old(x), out=Old(out))
    np.testing.assert_allclose(out.cpu(), rms_unit(x.cpu().numpy()), rtol=1e-6)


def test_it_waits_where_it_cannot_tell_a_framework_of_the_work():
    if not emulation.active():
        pytest.skip("needs the emulator's count of driver calls")

    def waits(**options):
        before = emulation.driver_calls("cuStreamSynchronize")
        lathe.rms_norm(put(normal(4, 96)), **options)
        return emulation.driver_calls("cuStreamSynchronize") > before

    assert waits() and waits(stream=0) and waits(out=put(normal(4, 96)))
    assert not waits(out=put(normal(4, 96)), stream=0)


@pytest.mark.gpu
def test_cupy_uses_its_current_stream():
    cupy = pytest.importorskip("cupy")
    values = normal(4, 96)
    x, out = put(values), cupy.zeros((4, 96), np.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        lathe.rms_norm(x, out=out)
        graph = stream.end_capture()
        assert not out.get().any()
        graph.launch()
        np.testing.assert_allclose(out.get(), rms_unit(values), rtol=1e-6)
