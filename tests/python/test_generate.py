"""`generate` gives the same results with lathe's beam search as with its own."""

import pytest

import lathe

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from bench.models import build  # noqa: E402
from lathe.transformers import beam_search  # noqa: E402

pytestmark = pytest.mark.usefixtures("without_fla")
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def compare(model, is_served=True, **options):
    options = {"num_beams": 4, "max_new_tokens": 7, **DETAILS, **options}
    torch.manual_seed(1)
    wanted = model.generate(**options)
    torch.manual_seed(1)
    launches = sum(lathe.counters())
    got = model.generate(custom_generate=beam_search, **options)
    assert (sum(lathe.counters()) > launches) == is_served
    assert type(got) is type(wanted) and got.keys() == wanted.keys()
    assert len(got.scores) == len(got.logits) == len(wanted.scores)
    for name in {"sequences", "sequences_scores", "beam_indices"} & got.keys():
        torch.testing.assert_close(got[name], wanted[name], atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(got.scores[:2], wanted.scores[:2])
    return got


def padded_prompts(device):
    tokens = torch.randint(3, 1000, (3, 6), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) >= torch.tensor([[0], [3], [1]])).long()
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def ending_often(model_type, device):
    """Its requests end at different steps."""
    model = build(model_type, device, small=True)
    model.lm_head.weight.data *= 10
    favoured = torch.zeros(1000, device=device).index_fill(
        0, torch.tensor([2, 5], device=device), 4
    )
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + favoured)
    model.generation_config.pad_token_id = 0
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_return_sequences": 3, "eos_token_id": [2, 5], "length_penalty": 0.3},
        {"eos_token_id": [2, 5], "early_stopping": True, "pad_token_id": 9, "max_new_tokens": 12},
        {"early_stopping": "never", "length_penalty": 2.0, "use_cache": False},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "min_new_tokens": 3},
        {"forced_eos_token_id": 2, "renormalize_logits": True, "num_return_sequences": 4},
        {"eos_token_id": None, "cache_implementation": "static", "disable_compile": True},
    ],
    ids=str,
)
def test_settings_on_padded_prompts(device, options):
    compare(ending_often("llama", device), **padded_prompts(device), **options)


def test_a_hybrid_cache_and_plain_sequences(device):
    model, prompts = ending_often("qwen3_5_text", device), padded_prompts(device)
    found = compare(model, **prompts, num_return_sequences=2)
    options = {"num_beams": 4, "max_new_tokens": 7, "num_return_sequences": 2}
    with lathe.transformers.patch(model):
        patched = model.generate(**prompts, **options, custom_generate=beam_search)
    assert torch.equal(patched, found.sequences)


def test_a_processor_sees_only_tokens_that_it_allowed(device):
    allowed = [2, *range(10, 20)]

    def constrain(request, tokens):
        assert set(tokens[6:].tolist()) <= set(allowed)
        return allowed[request > 0 :]

    options = {"prefix_allowed_tokens_fn": constrain, "early_stopping": True, "max_new_tokens": 12}
    found = compare(ending_often("llama", device), **padded_prompts(device), **options)
    assert found.beam_indices[0, -1] == -1 < found.beam_indices[1, -1]


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True}, {"num_beams": 1}, {"max_time": 1e6}, {"output_hidden_states": True}],
    ids=str,
)
def test_other_settings_go_to_transformers(device, options):
    compare(ending_often("llama", device), is_served=False, **padded_prompts(device), **options)


def pretrained(kind, name, device):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return kind.from_pretrained(name, dtype=torch.float32).to(device), tokenizer
    except OSError:
        pytest.skip(f"cannot download {name}")


def test_a_pretrained_decoder_and_the_example(device, capsys):
    from examples.beam_search import main

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = pretrained(transformers.AutoModelForCausalLM, name, device)
    texts = ["The capital of France is", "A lathe is a machine that turns a piece of"]
    prompts = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left").to(device)
    compare(model, **prompts, num_return_sequences=2, no_repeat_ngram_size=2)
    main(name, texts[0], device)
    assert "Paris" in capsys.readouterr().out


def test_a_pretrained_encoder_and_decoder(device):
    model, tokenizer = pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", device)
    texts = ["translate English to German: Good morning.", "translate English to French: A house."]
    prompts = tokenizer(texts, return_tensors="pt", padding=True).to(device)
    found = compare(model, **prompts, num_return_sequences=3, max_new_tokens=12)
    assert "Morgen" in tokenizer.decode(found.sequences[0])
