"""`lathe warmup --model`."""

import json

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
            sizes = entry["hidden"] if isinstance(entry["hidden"], list) else [entry["hidden"]]
            found |= {f"{size}{mark}" for size in sizes}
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


def test_every_known_type_has_rules_that_work(cli):
    message = manifest_of(cli, {"model_type": "mamba"}, code=2)
    assert '{"version": 1, "ops"' in message and "config.json" in message
    known = message.split("Known: ")[1].split(". ")[0].split(", ")
    assert len(known) > 15
    for model_type in known:
        assert manifest_of(cli, {"model_type": model_type}, "--dtype", "fp16", "--training")


def test_the_engines_choices(cli):
    entries = manifest_of(
        cli, QWEN, "--tp", 4, "--dtype", "float16", "--state-dtype", "BF16", "--beams", 5
    )
    by_op = {str(entry["op"]): entry for entry in entries}
    rule = by_op[str(["gated_delta_decode", "gated_delta_prefill"])]
    assert (rule["key_heads"], rule["value_heads"], rule["state_dtype"], rule["dtype"]) == (
        4,
        8,
        "bf16",
        "fp16",
    )
    assert by_op["causal_conv1d"]["channels"] == 2048
    assert by_op["beam_step"] == {
        "op": "beam_step",
        "vocabulary": 151936,
        "beams": 5,
        "dtype": ["fp16", "fp32"],
    }
    assert "rms_norm_backward" not in by_op
    assert "rms_norm_backward" in str(manifest_of(cli, QWEN, "--training"))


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
        (QWEN | {"hidden_size": "=hidden_size"}, [], '"hidden_size" must be a whole number'),
        (QWEN | {"head_dim": float("inf")}, [], '"head_dim" must be a whole number'),
        (QWEN | {"torch_dtype": "float8_e4m3fn"}, [], '"dtype" must be one of'),
        ({"model_type": "bert"}, ["--beams", 2], "does not decode"),
        ({"version": 1, "ops": []}, [], 'no "model_type"'),
        (b"[" * 100000, [], "nests deeper than 32"),
        (b" " * (9 << 20), [], "larger than 8 MiB"),
    ],
    ids=range(8),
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
