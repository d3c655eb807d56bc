"""`patch` knows a module by what it computes, and a patched model keeps all that it could do."""

import copy
import pickle

import pytest

import lathe

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from bench.models import build, to_bf16  # noqa: E402
from lathe.transformers import manifest, patch, unpatch  # noqa: E402

pytestmark = pytest.mark.usefixtures("without_fla")


def launches():
    return sum(lathe.counters())


def unit(x, eps=1e-6, axis=-1):
    return x.float() * (x.float().square().mean(axis, keepdim=True) + eps).rsqrt()


def module_of(formula, name="Mine", **attributes):
    """With names that say nothing."""
    module = type(name, (torch.nn.Module,), {"forward": formula})()
    module.a = torch.nn.Parameter(torch.randn(64))
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize(
    ("formula", "entry"),
    [
        (lambda m, x: m.a * unit(x, m.tiny).to(x.dtype), {"rounding": "twice"}),
        (lambda m, x: (m.a * unit(x, 1e-5)).to(x.dtype), {"rounding": "once"}),
        (lambda m, x: ((1 + m.a.float()) * unit(x)).to(x.dtype), {"weight_offset": True}),
        (lambda m, x: torch.layer_norm(x, [64], m.a, None, m.tiny), {"op": "layer_norm"}),
        (
            lambda m, x, g: (m.a * unit(x) * g.float().sigmoid()).to(x.dtype),
            {"gate_mode": "sigmoid"},
        ),
    ],
    ids=range(5),
)
@torch.no_grad()
def test_a_norm_is_known_by_what_it_computes(device, formula, entry):
    module = module_of(formula, other=0.01, tiny=3e-4).to(device, torch.bfloat16)
    x = 0.03 * torch.randn(2, 3, 5, 64, device=device).bfloat16()
    inputs = [x.transpose(1, 2)] if formula.__code__.co_argcount == 2 else [x, x.flip(0) * 30]
    (found,) = manifest(module)["ops"]
    assert entry.items() <= found.items()
    patch(module)
    module.tiny = 1e-3
    before, wanted = launches(), formula(module, *inputs)
    got = module(*inputs)
    assert launches() > before and got.stride() == wanted.stride() and got.dtype == wanted.dtype
    assert (got != wanted).float().mean() < 0.01


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.a * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda m, x: m.a * unit(x.unflatten(-1, (2, 32))).flatten(-2),
        lambda m, x: m.a * unit(x, axis=1),
        lambda m, x: m.a * unit(x.clamp(-500, 500)),
        lambda m, x: torch.nn.functional.dropout(m.a * unit(x), 0.1, m.training),
        lambda m, x: m.seen.append(x) or m.a * unit(x),
        lambda m, x: m.a * x.copy_(unit(x)),
        lambda m, x: (m.a * unit(x), x),
        lambda m, x: m.missing,
    ],
    ids=range(9),
)
def test_what_is_nearly_a_norm_is_left(caplog, formula):
    module = module_of(formula, "NearlyNorm", seen=[])
    done = patch(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU(), module))
    assert not done.replaced and list(done.left) == ["2"] and module.seen == []
    assert "nothing. It left 1 x NearlyNorm" in caplog.text


@torch.no_grad()
def test_a_result_of_another_dtype_comes_from_the_modules_own_code(device):
    module = module_of(lambda m, x: m.a * unit(x).to(x.dtype)).to(device)
    x = torch.randn(3, 64, device=device).bfloat16()
    wanted = module(x)
    patch(module)
    assert wanted.dtype == torch.float32 and torch.equal(module(x), wanted)
    norm = torch.nn.LayerNorm(64, device=device, dtype=x.dtype)
    with torch.autocast(device, x.dtype):
        wanted = norm(x)
        with patch(norm):
            torch.testing.assert_close(norm(x), wanted)


@torch.no_grad()
def test_copies_use_their_own_weights(device):
    model = build("qwen3_next", device, small=True)
    tokens = torch.randint(1000, (1, 4), device=device)
    wanted = model(tokens).logits
    patch(model)
    before = launches()
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(model.model))(tokens)[0], model.model(tokens)[0]
    )
    torch.testing.assert_close(copy.deepcopy(model)(tokens).logits, wanted)
    assert launches() > before + 3 * 17

    replica, x = model.model.norm._replicate_for_data_parallel(), torch.randn(3, 64, device=device)
    replica.weight = model.model.norm.weight + 1
    torch.testing.assert_close(replica(x), unit(x) * (1 + replica.weight))


@pytest.mark.parametrize("part", ["input_layernorm", "ffn_hc.input_norm", "attn_hc"])
@torch.no_grad()
def test_hooks_inside_a_fused_layer_run(device, part):
    model = to_bf16(build("deepseek_v4", device, small=True))
    tokens, calls = torch.randint(1000, (1, 5), device=device), []
    wanted = model(tokens).logits.float()
    patch(model)
    model.model.layers[1].get_submodule(part).register_forward_hook(lambda *_: calls.append(1))
    assert (model(tokens).logits - wanted).norm() < 0.03 * wanted.norm() and calls == [1]


def test_a_gradient_that_a_hook_brings_into_a_frozen_model(device):
    model = to_bf16(build("deepseek_v4", device, small=True)).requires_grad_(False)
    steering = torch.zeros(64, dtype=torch.bfloat16, device=device, requires_grad=True)
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, out: out + steering)
    tokens = torch.randint(1000, (1, 5), device=device)
    (wanted,) = torch.autograd.grad(model(tokens, labels=tokens).loss, steering)
    patch(model)
    (got,) = torch.autograd.grad(model(tokens, labels=tokens).loss, steering)
    assert (got - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize("patches_first", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "deepseek_v4"])
@torch.no_grad()
def test_offloading_in_either_order(device, model_type, patches_first):
    accelerate = pytest.importorskip("accelerate")
    model = to_bf16(build(model_type, device, small=True))
    tokens = torch.randint(1000, (2, 5), device=device)
    wanted = model(tokens).logits.float()
    resident, before = copy.deepcopy(model), launches()
    patch(resident)
    resident(tokens)
    usual = launches() - before
    assert usual > 0
    done = patch(model) if patches_first else None
    accelerate.cpu_offload(model, execution_device=torch.device(device))
    done = done or patch(model)
    for is_patched in (True, False):
        before = launches()
        assert (model(tokens).logits - wanted).norm() < 0.03 * wanted.norm()
        # An offloaded mHC layer leaves its norms apart, and so launches more.
        count = launches() - before
        assert not done.left and (count >= usual if is_patched else count == 0)
        unpatch(model)


def test_lora(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["in_proj_qkv", "q_proj"],
        modules_to_save=["input_layernorm"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(build("qwen3_5_text", device, small=True), config)
    tokens = torch.randint(1000, (1, 5), device=device)
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def results():
        gradients = torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, trained)
        return torch.no_grad()(model)(tokens).logits, gradients

    wanted = results()
    assert "gated delta rule" in patch(model).replaced.values()
    torch.testing.assert_close(results(), wanted, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_5_text"])
@torch.no_grad()
def test_a_patched_model_compiles_whole(device, model_type):
    model, tokens = (
        build(model_type, device, small=True),
        torch.randint(1000, (2, 5), device=device),
    )
    wanted = model(tokens, use_cache=False).logits
    patch(model)
    fast = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(fast(tokens, use_cache=False).logits, wanted, atol=1e-4, rtol=1e-3)
    before = launches()
    fast(tokens, use_cache=False)
    assert launches() > before + 16
    torch.compiler.reset()


def test_a_forward_that_something_else_set_stays():
    norm = torch.nn.LayerNorm(8)
    norm.forward = lambda x: x
    assert patch(norm).left == {"": "something else has replaced its forward"}


@torch.no_grad()
def test_after_prepare_no_size_loads_a_kernel(device):
    model = build("gemma3_text", device, small=True)
    lathe.configure()
    patch(model, prepare=True)
    loaded = lathe.counters()
    for length in (1, 40, 700):
        model(torch.randint(1000, (1, length), device=device))
    after = lathe.counters()
    assert loaded.disk_hits + loaded.compiles > 0
    assert after.memory_hits > loaded.memory_hits and after[1:] == loaded[1:]
    with pytest.raises(lathe.Error, match="99"):
        lathe.prepare(manifest(model), device=99)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"dtype": torch.float64}], ids=str)
def test_pytorchs_own_norm_on_small_inputs(device, options):
    norm = torch.nn.LayerNorm(64, 0.1, device=device, **options)
    torch.nn.init.normal_(norm.weight)
    patch(torch.nn.Sequential(norm))
    x = torch.randn(3, 2, 64).to(norm.weight)
    for view in (x, x[0, 0], x.transpose(0, 1)):
        before = launches()
        got, expected = norm(view), torch.layer_norm(view, [64], norm.weight, norm.bias, 0.1)
        torch.testing.assert_close(got, expected, check_stride=True)
        assert got.requires_grad and (launches() > before) == ("dtype" not in options)


@torch.no_grad()
@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # the emulator's view
def test_the_short_way_of_pytorchs_own_norm_gives_way_to_every_transform(device):
    norm = torch.nn.LayerNorm(64, 0.1, device=device)
    torch.nn.init.normal_(norm.weight)
    plain, x = copy.deepcopy(norm), torch.randn(3, 2, 64, device=device)
    patch(torch.nn.Sequential(norm))
    before = launches()
    torch.testing.assert_close(norm(x), plain(x))
    assert launches() == before + 1
    for run in (
        lambda module: torch.func.vmap(module)(x),
        lambda module: torch.func.functionalize(module)(x),
        lambda module: torch.func.jvp(module, (x,), (x.flip(0),)),
        lambda module: torch.func.grad(lambda rows: module(rows).square().sum())(x),
        lambda module: module(torch.nested.nested_tensor([x[0], x[1, :1]])).unbind(),
        lambda module: module(torch._neg_view(x)),
        lambda module: module(x[:0]),
    ):
        torch.testing.assert_close(run(norm), run(plain))
