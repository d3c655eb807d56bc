"""`lathe warmup --model`."""

import json
import re
from pathlib import Path

import pytest

QWEN = {
    "model_type": "qwen3_next", "torch_dtype": "bfloat16", "hidden_size": 2048, "head_dim": 256,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "vocab_size": 151936,
}  # fmt: skip


def manifest_of(cli, config, *words, code=0):
    content = config if isinstance(config, bytes) else json.dumps(config).encode()
    (cli.folder / "config.json").write_bytes(content)
    result = cli.run("warmup", "--model", cli.folder, "--print-manifest", *words, code=code)
    return result.stderr if code else json.loads(result.stdout)["ops"]


def widths(entries):
    """Each norm's, with a letter for LayerNorm, 1 + w and a gate."""
    found = set()
    for entry in entries:
        if entry["op"] in ("rms_norm", "layer_norm"):
            mark = (
                "L" * (entry["op"] == "layer_norm")
                + "O" * ("weight_offset" in entry)
                + "G" * ("gate" in entry)
            )
            found.add(f"{entry['hidden']}{mark}")
    return found


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "llama", "hidden_size": 8192}, "8192"),
        (
            {
                "model_type": "qwen3_moe",
                "hidden_size": 1024,
                "num_attention_heads": 16,
                "head_dim": None,
            },
            "1024 64",
        ),
        (QWEN, "2048O 256O 128G"),
        (
            {
                "model_type": "qwen3_5",
                "text_config": {"hidden_size": 5120},
                "vision_config": {"hidden_size": 1152},
            },
            "5120O 256O 128G 1152L",
        ),
        ({"model_type": "deepseek_v3", "q_lora_rank": None}, "7168 512"),
        ({"model_type": "deepseek_v4", "dtype": "bfloat16"}, "4096 1024 512 128"),
        ({"model_type": "gemma3_text", "head_dim": 128}, "2304O 128O"),
        (
            {"model_type": "gemma4", "text_config": {"hidden_size_per_layer_input": 0}},
            "2304 256 512",
        ),
        ({"model_type": "gpt2", "n_embd": 1600}, "1600L"),
        ({"model_type": "t5", "d_model": 768}, "768"),
        ({"model_type": "nemotron_h", "time_step_limit": [0.0, float("inf")]}, "4096 1024G"),
        ({"model_type": "bert", "id2label": {str(i): "label" for i in range(30000)}}, "768L"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_each_kind_of_model_gets_its_norms(cli, config, expected):
    assert widths(manifest_of(cli, config)) == set(expected.split())


def test_every_shipped_rule_works(cli):
    text = (Path(__file__).parents[2] / "config/models.json").read_text()
    known = set(json.loads(re.sub("//.*", "", text))["models"]) - {"any"}
    assert len(known) > 15
    sizes = {name: {"hidden_size": 4096} for name in ("ernie5_5_moe", "kimi_k3")}
    for model_type in known:
        assert manifest_of(
            cli,
            {"model_type": model_type, **sizes.get(model_type, {})},
            "--dtype",
            "fp16",
            "--training",
        )


@pytest.mark.parametrize(
    ("config", "expected", "is_inferred"),
    [
        ({"model_type": "chat", "llm_config": {"model_type": "qwen3"}}, "4096 128", False),
        ({"model_type": "k2", "architectures": ["DeepseekV3ForCausalLM"]}, "7168 1536 512", False),
        ({"model_type": "new", "d_model": 640}, "640 640O 640L", True),
        (
            {
                "model_type": "new_vl",
                "text_config": {"hidden_size": 512, "num_attention_heads": 8, "rms_norm_eps": 1e-6},
                "vision_config": {"hidden_size": 96},
            },
            "512 512O 64 64O 96 96L",
            True,
        ),
        (
            QWEN | {"model_type": "new", "linear_value_head_dim": 64, "rms_norm_eps": 1e-6},
            "2048 2048O 256 256O 64G",
            True,
        ),
        # mHC has no kernel for so many streams, and this head_dim is no single size.
        ({"model_type": "new", "n_embd": 64, "hc_mult": 9, "head_dim": [8]}, "64 64O 64L", True),
    ],
    ids=range(6),
)
def test_other_models_are_known_by_their_parts_or_keys(cli, config, expected, is_inferred):
    assert widths(manifest_of(cli, config)) == set(expected.split())
    result = cli.run("warmup", "--model", cli.folder, "--print-manifest")
    assert ("inferred" in result.stderr) == ("comment" in json.loads(result.stdout)) == is_inferred


def test_a_decay_for_each_channel_and_the_forms_of_mhc(cli):
    attention = {"num_heads": 96, "head_dim": 64, "short_conv_kernel_size": 3}
    for model_type in ("glm5_next", "new"):
        config = {"model_type": model_type, "text_config": {"linear_attn_config": attention}}
        entries = {
            str(e["op"]): e
            for e in manifest_of(cli, config, "--tp", 8, "--dtype", "bf16", "--training")
        }
        for op in ("gated_delta_layer", "gated_delta_backward"):
            assert [entries[op][key] for key in ("key_heads", "key_dim", "channel_decay")] == [
                12,
                64,
                True,
            ]
        assert entries["causal_conv1d_backward"]["width"] == 3
    for model_type, form in [
        ("glm5_next", "mean"), ("deepseek_v41", "shifted"), ("hy_v4", "none"),
        ("xing4_0", "transposed"),
    ]:  # fmt: skip
        entries = manifest_of(cli, {"model_type": model_type}, "--training")
        assert any(
            form in e.values() and str(e["op"]).endswith("_backward")
            for e in entries
            if "streams" in e
        )


def test_a_sigmoid_gate_is_baked(cli):
    entries = manifest_of(cli, QWEN | {"output_gate_type": "sigmoid"})
    assert [entry["gate"] for entry in entries if "gate" in entry] == [["silu", "sigmoid"]]


def test_the_dtype_is_the_one_that_transformers_would_load(cli):
    def dtype_of(code=0, **keys):
        entries = manifest_of(cli, {"model_type": "llama", **keys}, code=code)
        return entries if code else entries[0]["dtype"]

    assert dtype_of(dtype="auto") == "fp32"
    assert dtype_of(dtype="float16", text_config={"dtype": "bfloat16"}) == "fp16"
    assert dtype_of(quantization_config={}) == "bf16"
    header = json.dumps({"a": {"dtype": "F8_E4M3"}, "b": {"dtype": "F16"}}).encode()
    weights = cli.folder / "model-00001-of-00002.safetensors"
    weights.write_bytes(len(header).to_bytes(8, "little") + header)
    assert (dtype_of(torch_dtype="auto"), dtype_of(dtype="bfloat16")) == ("fp16", "bf16")
    weights.write_text("version https://git-lfs.github.com/spec/v1")
    assert "no whole safetensors file" in dtype_of(code=2)


RULES = {
    "version": 1,
    "parts": {"wide": [{"op": "layer_norm", "hidden": "=inner | 4 * width"}]},
    "models": {"mine": {"parts": ["rms", "wide"], "defaults": {"hidden_size": "=width"}}},
}


def with_rules(cli, rules, code=0):
    (cli.folder / "rules.json").write_text(json.dumps(rules))
    config = {"model_type": "mine", "width": 96}
    return manifest_of(cli, config, "--rules", "rules.json", code=code)


def test_a_users_rules_come_first_and_may_use_shipped_parts(cli):
    assert widths(with_rules(cli, RULES)) == {"96", "384L"}
    assert widths(with_rules(cli, RULES | {"parts": {"rms": [], **RULES["parts"]}})) == {"384L"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version"),
        ({"parts": []}, '"parts" must be an object'),
        ({"parts": {"wide": [3]}}, "parts.wide: it must be a list of entries"),
        ({"parts": {"wid": []}}, '"wid"'),
        ({"parts": {"wide": [{"op": "rms_norm", "hidden": "=width - 1"}]}}, "is no formula"),
        ({"parts": {"wide": [{"op": "rms_norm", "hidden": "=a*4", "optional": True}]}}, "formula"),
        ({"parts": {"wide": [{"op": "rms_norm", "hidden": "="}]}}, "is no formula"),
        ({"parts": {"wide": [{"op": "rms_norm", "hidden": "=width / 0"}]}}, "from 1 to"),
        ({"parts": {"wide": [{"op": "rms_norm", "hiden": "=width"}]}}, '"hidden"'),
        ({"models": {"mine": []}}, 'must be an object with "parts"'),
        ({"models": {"mine": {"parts": []}}}, "give it no op"),
        (
            {"models": {"mine": {"parts": ["rms"], "defaults": {"hidden_size": "=hidden_size"}}}},
            "depends on itself",
        ),
    ],
    ids=range(12),
)
def test_bad_rules_are_refused_with_their_cause(cli, change, message):
    assert message in with_rules(cli, RULES | change, code=2)


def test_the_engines_choices(cli):
    entries = manifest_of(
        cli, QWEN, "--tp", 4, "--dtype", "float16", "--state-dtype", "BF16", "--beams", 500
    )
    by_op = {str(entry["op"]): entry for entry in entries}
    rule = by_op[str(["gated_delta_decode", "gated_delta_prefill"])]
    assert (rule["key_heads"], rule["value_heads"], rule["state_dtype"], rule["dtype"]) == (
        [4, 8],
        8,
        "bf16",
        "fp16",
    )
    assert by_op["causal_conv1d"]["channels"] == 2048
    assert by_op["beam_step"] == {
        "op": "beam_step",
        "vocabulary": 151936,
        "beams": 500,
        "dtype": ["fp16", "fp32"],
    }
    assert "rms_norm_backward" not in by_op
    assert "rms_norm_backward" in str(manifest_of(cli, QWEN, "--training"))


def described(**inputs):
    return {"config_groups": {"0": {"input_activations": inputs or None}}}


@pytest.mark.parametrize(
    ("quantisation", "formats"),
    [
        ({"quant_method": "FP8", "weight_block_size": [128, 128]}, "fp8_group"),
        ({"quant_method": "fp8", "weight_block_size": [32, 64]}, "fp8_group64"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8_tensor"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "fp8_token"),
        (
            {"quant_algo": "NVFP4", "quantized_layers": {"a": {"quant_algo": "FP8"}}},
            "nvfp4 fp8_tensor",
        ),
        (described(type="int", num_bits=8, dynamic=True), "int8_token"),
        (described(type="float", num_bits=4, group_size=16, dynamic="local"), "nvfp4"),
        (described(type="float", num_bits=8, group_size=32, scale_dtype="torch.uint8"), "mxfp8"),
        (described(type="float", num_bits=8, dynamic=False), "fp8_tensor"),
        (described(type="int", num_bits=8, dynamic=True, symmetric=False), ""),
        (described(), ""),
        ({"quant_method": "awq", "config_groups": 3, "quantized_layers": [None]}, ""),
        ({"quant_method": "fp8", "weight_block_size": [1, 1e99]}, ""),
    ],
    ids=range(13),
)
def test_a_quantised_model_gets_the_formats_of_its_activations(cli, quantisation, formats):
    entries = manifest_of(cli, QWEN | {"quantization_config": quantisation})
    quantised = [entry for entry in entries if "quant" in entry]
    assert {f"{e['quant']}{e.get('quant_group', '')}" for e in quantised} == set(formats.split())
    assert widths(quantised) == ({"2048O", "128G"} if formats else set())
    assert [entry for entry in entries if "quant" not in entry] == manifest_of(cli, QWEN)


def test_a_width_that_the_group_does_not_divide_is_not_quantised(cli):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"model_type": "deepseek_v3", "kv_lora_rank": 192, "quantization_config": fp8}
    assert widths(e for e in manifest_of(cli, config) if "quant" in e) == {"7168", "1536"}
    entries = manifest_of(cli, {"model_type": "deepseek_v4", "quantization_config": fp8})
    assert ["mhc_pre", "mhc_fused"] in [entry["op"] for entry in entries if "quant" in entry]


@pytest.mark.parametrize(("engine", "state_dtype"), [("vllm", "bf16"), ("SGLang", "fp32")])
def test_an_engine_gets_one_form_of_the_rule_and_no_layer_norm(cli, engine, state_dtype):
    config = {"model_type": "qwen3_5", "text_config": QWEN, "vision_config": {"hidden_size": 1152}}
    entries = manifest_of(cli, config, "--engine", engine, "--tp", 8)
    rule, layer = (entry for entry in entries if "key_heads" in entry)
    for entry in (rule, layer):
        assert (entry["key_heads"], entry["value_heads"], entry["state_dtype"]) == (
            2,
            4,
            state_dtype,
        )
    assert layer["op"] == "gated_delta_layer"
    assert widths(entries) == {"2048O", "256O", "128G"}


def test_the_layer_and_replay(cli):
    def records(*words):
        entries = manifest_of(cli, QWEN, *words)
        return {e["op"]: e.get("record_dtype") for e in entries if "gated_delta" in e["op"]}

    assert records() == {"gated_delta_layer": ["none"]}
    assert records("--dtype", "fp32") == {}
    assert records("--record-dtype", "BF16", "--engine", "vllm") == {"gated_delta_decode": "bf16"}
    assert records("--record-dtype", "fp32") == {
        "gated_delta_layer": ["none", "fp32"],
        "gated_delta_decode": "fp32",
        "gated_delta_flush": "fp32",
        "gated_delta_advance": None,
    }
    assert "record_dtype" in manifest_of(cli, QWEN, "--record-dtype", "int8", code=2)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + json.dumps(QWEN, indent=1).replace("\n", ' // "NaN\r\n').encode(),
        json.dumps(QWEN | {"name": "caf\u00e9 \U0001f600"}, ensure_ascii=False).encode("utf-16"),
        json.dumps(
            QWEN | {"torch_dtype": "BF16", "hidden_size": 2048.0, "limit": -float("inf")}
        ).encode(),
        json.dumps({key.upper(): value for key, value in QWEN.items()}).encode(),
    ],
    ids=["bom-crlf-comments", "utf16", "spellings", "case"],
)
def test_a_config_as_people_save_it_gives_the_clean_result(cli, content):
    assert manifest_of(cli, content) == manifest_of(cli, QWEN)


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        (QWEN, ["--tp", 3], "linear_num_key_heads / tp is no whole number, with tp = 3"),
        (QWEN, ["--engine", "vlm"], '"vllm"'),
        (QWEN, ["--engine", "vllm", "--training"], "no beams or training"),
        (QWEN | {"hidden_size": "=hidden_size"}, [], '"hidden_size" must be a whole number'),
        (QWEN | {"head_dim": float("inf")}, [], '"head_dim" must be a whole number'),
        (QWEN | {"torch_dtype": "float8_e4m3fn"}, [], '"dtype" must be one of'),
        ({"model_type": "bert"}, ["--beams", 2], "does not decode"),
        ({"version": 1, "ops": []}, [], 'no "model_type"'),
        ({"model_type": "new"}, [], "no key for its width"),
        (b"[" * 100000, [], "nests deeper than 32"),
        (b" " * (9 << 20), [], "larger than 8 MiB"),
    ],
    ids=range(11),
)
def test_a_bad_config_is_refused_with_its_cause(cli, config, words, message):
    assert message in manifest_of(cli, config, *words, code=2)


def test_check_compiles_nothing_and_fails_until_all_is_baked(cli):
    (cli.folder / "gpt2.json").write_text('{"model_type": "gpt2"}')
    words = ("warmup", "--model", "gpt2.json", "--target", "sm_90")
    assert "layer_norm_hidden768_fp32" in cli.run(*words, "--check", code=1).stdout
    assert not (cli.folder / "cache").exists()
    count = cli.report(*words)["compiled"]
    assert cli.report(*words, "--check", LATHE_NVRTC_LIBRARY="none.so")["cached"] == count > 0
    next((cli.folder / "cache").rglob("*.kernel")).write_bytes(b"damaged")
    assert cli.report(*words, "--check", code=1)["missing"] == 1
