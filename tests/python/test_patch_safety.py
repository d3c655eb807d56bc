"""On any release of transformers, a patched model gives its own results, and `patch` names what it
leaves alone. scripts/test.sh also runs this on an old release and on the newest."""

import copy
import functools
import importlib

import pytest

import lathe

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from bench.models import build, to_bf16  # noqa: E402
from lathe.transformers import patch, unpatch  # noqa: E402

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
# Older ones have another cache, and newer ones may change anything.
IS_FULLY_SERVED = (5, 14) <= RELEASE <= (5, 27)
fully_served = pytest.mark.skipif(not IS_FULLY_SERVED, reason="needs a release from 5.14 to 5.27")
pytestmark = pytest.mark.usefixtures("without_fla")


@torch.no_grad()
def decoded(model):
    """The logits of a padded prompt, and of three steps from its cache."""
    tokens = torch.randint(1000, (2, 9), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(model.device)
    mask = torch.ones_like(tokens)
    mask[1, :2] = 0
    output = model(tokens[:, :6], attention_mask=mask[:, :6], use_cache=True)
    logits = [output.logits[:, 2:]]
    for end in (7, 8, 9):
        keywords = {"attention_mask": mask[:, :end], "past_key_values": output.past_key_values}
        logits.append(model(tokens[:, end - 1 : end], use_cache=True, **keywords).logits)
    return torch.cat(logits, 1).float()


def patch_and_compare(model, tolerance=1e-4):
    expected = decoded(model)
    done = patch(model)
    assert (decoded(model) - expected).norm() < tolerance * expected.norm()
    return done


@pytest.mark.parametrize(
    ("model_type", "op"),
    [
        ("qwen3_next", "gated delta rule"),
        ("qwen3_5_text", "gated delta rule"),
        ("deepseek_v4", "mHC layer"),
    ],
)
def test_a_patched_model_gives_its_own_results(device, caplog, model_type, op):
    model = build(model_type, device, small=True)
    # mHC's kernels take 16-bit streams.
    done = patch_and_compare(to_bf16(model), 0.03) if "mHC" in op else patch_and_compare(model)
    assert "rms_norm" in done.replaced.values()
    assert op in done.replaced.values() or (done.left and "It left" in caplog.text)
    if IS_FULLY_SERVED:
        assert not done.left and "lathe does not know" not in caplog.text


def scaled(forward):
    return lambda *arguments, **keywords: 1.01 * forward(*arguments, **keywords)


def scaled_results(forward):
    return lambda *arguments: tuple(1.01 * result for result in forward(*arguments))


def counting(forward):
    def count(module, *arguments, **keywords):
        if cache := keywords.get("cache", keywords.get("cache_params")):
            cache.layers[module.layer_idx].calls = 1
        return forward(module, *arguments, **keywords)

    return count


@fully_served
@pytest.mark.parametrize(
    ("model_type", "kind", "change"),
    [
        ("llama", "LlamaRMSNorm", scaled),
        ("qwen3_next", "Qwen3NextRMSNormGated", scaled),
        ("deepseek_v4", "DeepseekV4HyperConnection", scaled_results),
        ("deepseek_v4", "DeepseekV4HyperHead", scaled),
        ("deepseek_v4", "DeepseekV4DecoderLayer", scaled),
    ],
)
def test_a_module_that_a_release_has_changed_is_left(monkeypatch, model_type, kind, change):
    model = build(model_type, "cpu", small=True)
    changed = getattr(importlib.import_module(type(model).__module__), kind)
    monkeypatch.setattr(
        changed, "forward", functools.wraps(changed.forward)(change(changed.forward))
    )
    before = torch.get_rng_state()
    done = patch(model)
    parts = model.named_modules()
    assert {*done.left} >= {name for name, part in parts if isinstance(part, changed)} != set()
    assert f"x {kind}: it computes or caches something else" in str(done)
    assert torch.equal(torch.get_rng_state(), before)


@fully_served
@pytest.mark.parametrize("change", [scaled, counting])
def test_a_changed_delta_layer_keeps_its_own_code_around_the_ops(device, monkeypatch, change):
    model = build("qwen3_next", device, small=True)
    layer = model.model.layers[0].linear_attn
    own = type(layer).forward
    monkeypatch.setattr(type(layer), "forward", functools.wraps(own)(change(own)))
    assert not patch_and_compare(model).left
    unpatch(layer.norm)
    with torch.no_grad():
        cache = model(torch.ones(1, 3, dtype=int, device=device)).past_key_values
        launches = sum(lathe.counters())
        layer(torch.randn(1, 3, 64, device=device))
    assert sum(lathe.counters()) >= launches + 2
    assert hasattr(cache.layers[0], "calls") == (change is counting)


@fully_served
@pytest.mark.parametrize("name", ["causal_conv1d_update", "torch_chunk_gated_delta_rule"])
def test_a_function_that_a_release_has_changed_is_left(monkeypatch, name):
    model = build("qwen3_next", "cpu", small=True)
    file = importlib.import_module(type(model).__module__)
    change = scaled if "conv" in name else lambda f: lambda q, k, v, **rest: f(q, k, -v, **rest)
    monkeypatch.setattr(file, name, change(getattr(file, name)))
    assert "something else" in patch(model).left["model.layers.0.linear_attn"]


@fully_served
@torch.no_grad()
def test_an_unknown_keyword_or_cache_runs_the_modules_own_code(device, caplog):
    model = build("qwen3_next", device, small=True)
    layer, x = model.model.layers[0].linear_attn, torch.randn(1, 3, 64, device=device)
    plain = copy.deepcopy(layer)
    patch(model)
    unpatch(layer.norm)
    launches = sum(lathe.counters())
    assert torch.equal(layer(x, memory=1), plain(x, memory=1))
    assert "does not know memory=" in caplog.text and sum(lathe.counters()) == launches

    cache = transformers.DynamicCache(config=model.config)
    cache.layers[0].__class__ = type("Other", (type(cache.layers[0]),), {})
    keyword = "cache" if RELEASE >= (5, 24) else "cache_params"
    torch.testing.assert_close(layer(x, **{keyword: cache}), plain(x))
