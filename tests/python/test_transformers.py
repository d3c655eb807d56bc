"""lathe inside transformers' models: at the real widths on a GPU, and small under the emulator."""

import copy
import subprocess
import sys
from unittest import mock

import pytest

import lathe
from lathe.errors import from_status

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from bench.models import MODELS, build, to_bf16  # noqa: E402
from lathe.transformers import patch  # noqa: E402
from lathe.transformers._kernels import Kernels  # noqa: E402

pytestmark = pytest.mark.usefixtures("without_fla")


@torch.no_grad()
def logits_of(model, tokens):
    """Of a prefill, a second one that goes on from its cache, and then of some steps of decode."""
    first, second, *rest = tokens.split([tokens.shape[1] - 11, 5, *[1] * 6], 1)
    output = model(first, use_cache=True)
    parts = [
        model(part, past_key_values=output.past_key_values, use_cache=True).logits
        for part in (second, *rest)
    ]
    return torch.cat([output.logits, parts[0]], 1).float(), torch.cat(parts[1:], 1).float()


@pytest.fixture
def baked(tmp_path):
    """Bakes for a model by the command, and then serves from that alone."""

    def bake(config, *flags):
        config.save_pretrained(tmp_path)
        words = ["warmup", "--model", tmp_path, "--dtype", "bf16", *flags]
        subprocess.run([sys.executable, "-m", "lathe", *words], check=True, capture_output=True)
        lathe.configure(jit=False)

    yield bake
    lathe.configure()


def on_gpu_only(model_types, *slow):
    """Baking is slow under the emulator, and other models have the kernels of these."""
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name in slow)) for name in model_types]


@pytest.mark.parametrize("model_type", on_gpu_only(MODELS, "qwen3_next", "kimi_linear"))
def test_the_logits_are_as_close_to_fp32_as_before(device, baked, model_type):
    model = build(model_type, device, small=device != "cuda")
    tokens = torch.randint(1000, (2, 600 if device == "cuda" else 24), device=device)
    exact = logits_of(model, tokens)
    plain = logits_of(to_bf16(model), tokens)
    baked(model.config)
    with patch(model) as done:
        patched = logits_of(model, tokens)
    assert done.replaced and lathe.counters().memory_hits > len(done.replaced)
    assert lathe.counters().compiles == 0
    for truth, before, after in zip(exact, plain, patched, strict=True):
        errors = [((x - truth).norm() / truth.norm()).item() for x in (before, after)]
        print(model_type, *(f"{error:.5f}" for error in errors))
        # Both are rounding noise, which moves by a few percent from one draw to the next.
        assert errors[1] <= 1.05 * errors[0] < 0.1
    launches = lathe.counters().memory_hits
    logits_of(model, tokens[:, :12])
    assert lathe.counters().memory_hits == launches


@torch.no_grad()
def test_it_says_what_it_replaced_and_shares_caches_with_the_plain_model(device):
    model = build("qwen3_next", device, small=True)
    tokens = torch.randint(1000, (2, 9), device=device)
    mask = (torch.arange(9, device=device) >= torch.tensor([[0], [3]], device=device)).long()
    expected = model(tokens, attention_mask=mask).logits
    cache = model(tokens[:, :7], attention_mask=mask[:, :7], use_cache=True).past_key_values
    keys = list(model.state_dict())
    kinds = [type(module) for module in model.modules()]
    done = patch(model)
    assert done.replaced["model.layers.0.linear_attn"] == "gated delta rule"
    assert "3 x gated delta rule" in str(done) and patch(model).replaced == done.replaced
    assert list(model.state_dict()) == keys
    for position, runner in ((7, copy.deepcopy(model)), (8, model)):
        step = runner(
            tokens[:, [position]], attention_mask=mask[:, : position + 1], past_key_values=cache
        )
        torch.testing.assert_close(step.logits[:, 0], expected[:, position], rtol=1e-3, atol=1e-4)
        done.undo()
    assert [type(module) for module in model.modules()] == kinds


def test_training_gives_the_same_gradients_from_a_baked_cache(device):
    model = build("qwen3_next", device, small=True)
    tokens = torch.randint(1000, (1, 6), device=device)

    def gradients():
        return torch.autograd.grad(
            model(tokens, labels=tokens, use_cache=False).loss, [*model.parameters()]
        )

    expected = gradients()
    manifest = lathe.model_manifest(model.config, dtype=torch.float32, training=True)
    lathe.warmup([entry for entry in manifest["ops"] if "norm" in entry["op"]])
    lathe.configure(jit=False)
    try:
        with patch(model):
            for got, wanted in zip(gradients(), expected, strict=True):
                assert (got - wanted).norm() <= 1e-3 * wanted.norm() + 1e-9
    finally:
        lathe.configure()


@torch.no_grad()
@pytest.mark.parametrize("model_type", on_gpu_only(["qwen3_next", "qwen3_5_text"], "qwen3_next"))
def test_each_step_is_one_call_and_leaves_the_cache_that_transformers_does(
    device, baked, model_type, monkeypatch
):
    model = to_bf16(build(model_type, device, small=device != "cuda"))
    steps = 64 if device == "cuda" else 3
    prompt, *tokens = torch.randint(1000, (2, 70 + steps), device=device).split(
        [70, *[1] * steps], 1
    )
    fused, apart = (
        mock.Mock(wraps=op) for op in (Kernels.gated_delta_layer, Kernels.gated_delta_decode)
    )
    monkeypatch.setattr(Kernels, "gated_delta_layer", fused)
    monkeypatch.setattr(Kernels, "gated_delta_decode", apart)

    def first_layers_cache():
        cache = model(prompt, use_cache=True).past_key_values
        for token in tokens:
            model(token, past_key_values=cache, use_cache=True)
        return cache.layers[0].conv_states[0].float(), cache.layers[0].recurrent_states[0]

    expected = first_layers_cache()
    baked(model.config)
    with patch(model) as done:
        got = first_layers_cache()
        assert (
            fused.call_count
            == (steps + 1) * [*done.replaced.values()].count("gated delta rule")
            > 0
        )
        assert not apart.called
        for ours, theirs in zip(got, expected, strict=True):
            assert (ours - theirs).norm() < 0.01 * theirs.norm()
        # As with a cache that has only the separate ops.
        fused.side_effect = from_status("", "not_cached")
        assert all(map(torch.equal, first_layers_cache(), got)) and apart.called
        # A hook on the norm must still be called.
        fused.reset_mock()
        for name, op in done.replaced.items():
            if op == "gated rms_norm":
                model.get_submodule(name).register_forward_hook(lambda *_: None)
        first_layers_cache()
        assert not fused.called
