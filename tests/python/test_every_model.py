"""Every causal language model of transformers gives its own logits once it is patched, and the
manifest from a config covers the one from the model's modules.

A seeded sample of the types runs, or all of them with LATHE_TEST_MODELS=all.
"""

import json
import os
import random
import subprocess
import sys

import pytest

import lathe

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from lathe.transformers import manifest, patch  # noqa: E402
from tests.python import small_models  # noqa: E402


def is_norm(module):
    """By its name, unless that is of a norm inside it."""
    named = "Norm" in type(module).__name__.removeprefix("RobertaPreLayerNorm")
    return named and not any(map(is_norm, module.children()))


@torch.no_grad()
def test_patched_models_give_their_own_logits(device, without_fla):
    types = small_models.TYPES
    if os.environ.get("LATHE_TEST_MODELS") != "all":
        types = random.Random(0).sample(types, 30)
    built, with_norms, served, wrong = [], [], [], []
    for model_type in types:
        if (small := small_models.build(model_type, device)) is None:
            continue
        model, tokens, wanted = small
        done = patch(model)
        launches = sum(lathe.counters())
        got = model(input_ids=tokens, use_cache=False).logits
        built.append(model_type)
        if not (got - wanted).norm() <= 1e-4 * wanted.norm():
            wrong.append(model_type)
        norms = {name for name, m in model.named_modules() if is_norm(m)}
        if norms:
            with_norms.append(model_type)
        if norms and norms <= done.replaced.keys() and sum(lathe.counters()) > launches:
            served.append(model_type)
    print(f"Of {len(types)} types, {len(built)} were built and {len(with_norms)} have norms.")
    print(f"{len(served)} have all served, and these not: {sorted({*with_norms} - {*served})}")
    assert not wrong
    assert len(built) >= 0.7 * len(types) and len(served) >= 0.9 * len(with_norms)


def kernels_of(document, folder):
    (folder / "manifest.json").write_text(json.dumps(document))
    words = ["warmup", folder / "manifest.json", "--target", "sm_90", "--check", "--json"]
    result = subprocess.run([sys.executable, "-m", "lathe", *words], capture_output=True)
    return {entry["name"] for entry in json.loads(result.stdout)["entries"]}


RULED = (
    "bert deepseek_v3 deepseek_v4 gemma gemma2 gemma3 gemma4 gpt2 llama mistral mixtral nemotron_h "
    "qwen2 qwen3 qwen3_moe qwen3_5 qwen3_5_moe qwen3_next t5 kimi_linear glm5_next hy_v4"
)
INFERRED = (
    "bamba cohere deepseek_v32 glm4_moe gpt_neox gpt_oss granite lfm2 llama4_text mamba olmo2 phi3 "
    "qwen3_vl stablelm"
)


@pytest.mark.parametrize("model_type", RULED.split() + INFERRED.split())
def test_the_rules_cover_what_the_modules_need(tmp_path, model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    needed = kernels_of(manifest(model), tmp_path)
    assert needed and not needed - kernels_of(lathe.model_manifest(config, dtype="bf16"), tmp_path)
