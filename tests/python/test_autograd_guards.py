"""Whatever autograd could not follow is refused, in every op and on every way to it."""

import pytest

import lathe

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402

from tests.python.registered import call  # noqa: E402


def ones(x, *shape):
    return torch.ones(shape, dtype=x.dtype, device=x.device)


# Each takes a tensor of [2, 4, 32], and reads it.
READERS = {
    "rms_norm": lambda x: lathe.rms_norm(x),
    "a weight": lambda x: lathe.layer_norm(ones(x, 3, 32), x[0, 0]),
    "on a stream": lambda x: lathe.rms_norm(x, stream=0),
    "backward": lambda x: lathe.rms_norm_backward(x, ones(x, 2, 4, 32), ones(x, 2, 4))[0],
    "convolution": lambda x: lathe.causal_conv1d(x, ones(x, 32, 4)),
    "decode": lambda x: lathe.gated_delta_decode(ones(x, 2, 4, 32), ones(x, 2, 4, 32), x),
    "top k": lambda x: lathe.log_softmax_topk(x, 2)[0],
}
# And these write it.
WRITERS = {
    "out": lambda x: lathe.rms_norm(ones(x, 2, 4, 32), out=x),
    "rstd": lambda x: lathe.rms_norm(ones(x, 32, 32), rstd=x[0, 0]),
    "on a stream": lambda x: lathe.rms_norm(ones(x, 2, 4, 32), out=x, stream=0),
    "registered": lambda x: call("rms_norm_out", x=ones(x, 2, 4, 32), out=x),
    "dx": lambda x: lathe.rms_norm_backward(*[ones(x, 2, 4, 32)] * 2, ones(x, 2, 4), dx=x),
    "convolution": lambda x: lathe.causal_conv1d(ones(x, 2, 4, 32), ones(x, 32, 4), out=x),
    "decode": lambda x: lathe.gated_delta_decode(*[ones(x, 2, 4, 32)] * 3, out=x),
}
ALL = {f"reads: {k}": v for k, v in READERS.items()} | {
    f"writes: {k}": v for k, v in WRITERS.items()
}


@pytest.fixture
def x(device):
    return torch.randn(2, 4, 32, device=device)


@pytest.mark.parametrize("name", ALL)
def test_a_tangent_is_refused(x, name):
    with forward_ad.dual_level():
        ALL[name](x)
        with pytest.raises(lathe.ArgumentError, match="no forward-mode derivative"):
            ALL[name](forward_ad.make_dual(x, torch.ones_like(x)))


def test_a_tangent_is_refused_by_the_registered_op_and_under_jvp(x):
    with forward_ad.dual_level(), pytest.raises(lathe.ArgumentError, match="forward-mode"):
        call("rms_norm", x=forward_ad.make_dual(x, x), wanted="out")
    with pytest.raises(lathe.ArgumentError, match="forward-mode"):
        torch.func.jvp(lathe.rms_norm, (x,), (x,))


@pytest.mark.parametrize("name", WRITERS)
def test_a_tensor_with_a_history_is_not_overwritten(x, name):
    doubled = 2 * x.requires_grad_()
    with pytest.raises(lathe.ArgumentError, match="no_grad"):
        WRITERS[name](doubled)
    assert torch.equal(doubled, 2 * x)
    squares = doubled.square().sum()
    with torch.no_grad():
        WRITERS[name](doubled)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares.backward()


@pytest.mark.parametrize("name", READERS)
def test_a_gradient_flows_or_is_refused(x, name):
    if name in ("rms_norm", "a weight", "convolution"):
        assert READERS[name](x.requires_grad_()).requires_grad
        return
    with pytest.raises(lathe.ArgumentError, match=r"no_grad|under autograd"):
        READERS[name](x.requires_grad_())


@pytest.mark.parametrize("name", [name for name in ALL if name != "writes: registered"])
def test_the_negative_bit_is_refused(x, name):
    with pytest.raises(lathe.ArgumentError, match="negative bit"):
        ALL[name](torch._neg_view(x))
