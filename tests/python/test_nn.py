"""lathe.nn's modules give what PyTorch's give, wherever those work."""

import copy
import itertools

import pytest

import lathe

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402

import lathe.nn  # noqa: E402

NAMES = ["RMSNorm", "LayerNorm"]


def pair(name, *arguments, **options):
    theirs = getattr(torch.nn, name)(*arguments, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = getattr(lathe.nn, name)(*arguments, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def layout(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def compare(ours, theirs, x):
    """Values, dtypes, strides and gradients. Returns whether a kernel ran."""
    x, launches = x.detach().requires_grad_(), sum(lathe.counters())
    got, wanted = ours(x), theirs(x)
    limit = 4e-2 if wanted.dtype.itemsize == 2 else 1e-3
    torch.testing.assert_close(got, wanted, atol=limit / 10, rtol=limit)
    # On a GPU, PyTorch's result is contiguous where on the CPU its RMSNorm keeps the layout.
    is_cpu_only = isinstance(theirs, torch.nn.RMSNorm) and x.is_cpu and got.is_contiguous()
    assert layout(got) == layout(wanted) or is_cpu_only or x.numel() == 0
    dy = torch.randn_like(wanted)
    gradients = [
        torch.autograd.grad(y, [x, *module.parameters()], dy)
        for y, module in ((got, ours), (wanted, theirs))
    ]
    torch.testing.assert_close(*gradients, atol=limit, rtol=limit)
    return sum(lathe.counters()) > launches


@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_own_samples(device, name):
    pytest.importorskip("expecttest")
    from torch.testing._internal import common_methods_invocations, common_modules

    kind, dtype = getattr(torch.nn, name), torch.float32
    (info,) = (info for info in common_modules.module_db if info.module_cls is kind)
    cases = []
    for sample in info.module_inputs_func(info, device, dtype, requires_grad=False, training=True):
        built = sample.constructor_input
        modules = pair(name, *built.args, **built.kwargs | {"device": device})
        cases.append((modules, *sample.forward_input.args))

    op = "nn.functional." + {"RMSNorm": "rms_norm", "LayerNorm": "layer_norm"}[name]
    (info,) = (info for info in common_methods_invocations.op_db if info.name == op)
    for sample in info.sample_inputs(device, dtype):
        shape, *weights = sample.args
        modules = pair(name, shape, elementwise_affine=False, **sample.kwargs)
        for module, (key, weight) in itertools.product(
            modules, list(zip(["weight", "bias"], weights, strict=False))
        ):
            setattr(module, key, None if weight is None else torch.nn.Parameter(weight))
        cases += [(modules, sample.input), (modules, sample.noncontiguous().input)]
    served = [compare(*modules, x) for modules, x in cases]
    assert sum(served) >= 8, served


@pytest.mark.parametrize("name", NAMES)
def test_any_layout(device, name):
    ours, theirs = pair(name, 64, device=device)
    x = torch.randn(2, 3, 4, 128, device=device)
    packed = [x[..., :64], x[0, :, :, 64:], x[..., 1:65], x[:, :1, :, :64].expand(-1, 3, -1, -1)]
    for view in [*packed, x[0, ..., :64].transpose(0, 1), x[..., :64].permute(2, 0, 1, 3)]:
        assert compare(ours, theirs, view)
    channels_last = torch.randn(2, 3, 4, 64, device=device).to(memory_format=torch.channels_last)
    for view in (x[..., ::2], channels_last, x[:0, ..., :64]):
        compare(ours, theirs, view)
    with torch.no_grad():
        negated = torch._neg_view(x[..., :64].contiguous())
        torch.testing.assert_close(ours(negated), theirs(negated))
        nested = torch.nested.nested_tensor(
            [x[0, 0, :, :64], x[0, 0, :2, :64]], layout=torch.jagged
        )
        torch.testing.assert_close(ours(nested).values(), theirs(nested).values())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(device, name, dtype):
    ours, theirs = pair(name, 64, device=device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16):
        is_served = compare(ours, theirs, torch.randn(3, 64, device=device, dtype=dtype))
    assert is_served == (dtype == torch.float32)


def with_tangent(norm, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(norm(forward_ad.make_dual(x, x.cos()))).tangent


def penalty_gradient(norm, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(norm(x).tanh().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, norm.weight])


TRANSFORMS = {
    "grad": lambda norm, x: torch.func.grad(lambda x: norm(x).tanh().sum())(x),
    "vmap": lambda norm, x: torch.no_grad()(torch.vmap(norm))(x),
    "hessian": lambda norm, x: torch.func.hessian(lambda x: norm(x).tanh().sum())(x[0]),
    "jacobian": lambda norm, x: torch.autograd.functional.jacobian(norm, x, vectorize=True),
    "functionalize": lambda norm, x: torch.func.functionalize(norm)(x),
    "tangent": with_tangent,
    "penalty": penalty_gradient,
    "script": lambda norm, x: torch.jit.script(norm)(x),
    "trace": lambda norm, x: torch.jit.trace(norm, x)(x + 1),
    "fx": lambda norm, x: torch.fx.symbolic_trace(norm)(x),
    "export": lambda norm, x: torch.export.export(norm, (x,)).module()(x + 1),
    "meta": lambda norm, x: copy.deepcopy(norm).to("meta")(x.to("meta")).shape,
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(device, name, transform):
    x = torch.randn(3, 64, device=device)
    results = [TRANSFORMS[transform](norm, x) for norm in pair(name, 64, device=device)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_dtensor(device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        mesh, x = init_device_mesh(device, (1,)), torch.randn(2, 4, 64, device=device)
        style = SequenceParallel(use_local_output=True)
        norms = pair("LayerNorm", 64, device=device)
        torch.testing.assert_close(*(parallelize_module(n, mesh, style)(x) for n in norms))
    finally:
        torch.distributed.destroy_process_group()
