"""Beam search from PyTorch, against transformers' `generate`."""

import gc
import os
import random

import pytest

import lathe
from tests.python import emulation

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCABULARY = 97


@pytest.fixture(scope="module")
def small_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=32,
        n_layer=1,
        n_head=2,
        n_positions=64,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    return transformers.GPT2LMHeadModel(config).eval()


def record(model, prompts, beams, length, ends, penalty=1.0, stopping=False):
    """What `generate` gives, with the beams' tokens so far and their logits at each step."""
    prefixes = []

    def note_prefixes(tokens, scores):
        prefixes.append(tokens.view(len(prompts), beams, -1)[..., prompts.shape[1] :].tolist())
        return scores

    result = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), num_beams=beams, max_new_tokens=length,
        num_return_sequences=beams, eos_token_id=ends, pad_token_id=0, length_penalty=penalty,
        early_stopping=stopping, do_sample=False, output_logits=True, output_scores=True,
        return_dict_in_generate=True, logits_processor=[note_prefixes],
    )  # fmt: skip
    shape = (len(prompts), beams, -1)
    return {
        "logits": torch.stack([logits.view(shape) for logits in result.logits]),
        "prefixes": prefixes,
        "tokens": result.sequences[:, prompts.shape[1] :].view(shape),
        "lengths": (result.beam_indices >= 0).sum(-1).view(shape[:2]),
        "scores": result.sequences_scores.view(shape[:2]),
        "length": length,
        "options": {"end_ids": ends, "length_penalty": penalty, "early_stopping": stopping},
    }


def assert_same(found, theirs):
    assert found.lengths.tolist() == theirs["lengths"].tolist()
    torch.testing.assert_close(found.scores.cpu(), theirs["scores"], rtol=1e-6, atol=1e-4)
    real = found.tokens[..., : theirs["tokens"].shape[-1]].cpu()
    assert torch.equal(real, theirs["tokens"].masked_fill(real < 0, -1))
    assert torch.equal((found.tokens >= 0).sum(-1), found.lengths)


def replay(theirs, device):
    """Gives each beam the logits of its own tokens, since sums that tie may rank either way."""
    requests, beams = theirs["scores"].shape
    search = lathe.BeamSearch(requests, beams, theirs["length"], device=device, **theirs["options"])
    live = {request: [[]] * beams for request in range(requests)}
    sums = torch.zeros(requests, beams, dtype=torch.float64)
    for logits, prefixes in zip(theirs["logits"].clone(), theirs["prefixes"], strict=True):
        assert live
        for request, ours in live.items():
            assert sorted(ours) == sorted(prefixes[request])
            places = [prefixes[request].index(beam) for beam in ours]
            # Only beams whose sums tie, within fp32's rounding, may have changed places.
            torch.testing.assert_close(sums[request, places], sums[request], rtol=1e-6, atol=0)
            logits[request] = logits[request, places]
        step = search.step(logits.to(device))
        parents, tokens, done = step.parents.tolist(), step.tokens.tolist(), step.done.tolist()
        log_probs = logits.double().log_softmax(-1)
        for request in live:
            chosen = parents[request], tokens[request]
            sums[request] = (sums[request, :, None] + log_probs[request])[chosen]
        live = {
            request: [ours[parents[request][k]] + [tokens[request][k]] for k in range(beams)]
            for request, ours in live.items()
            if not done[request]
        }
    assert all(done)
    assert_same(search.finalize(results=beams), theirs)
    return len(theirs["logits"]) < theirs["length"]


def test_the_same_logits_give_transformers_results(device, small_model):
    ended_early = 0
    for seed in range(240 if device == "cuda" else 40):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        theirs = record(
            small_model,
            torch.randint(VOCABULARY, (draw.randint(1, 3), 4)),
            draw.choice([2, 3, 4, 9, 16] if device == "cuda" else [2, 4]),
            draw.randint(1, 24),
            draw.sample(range(VOCABULARY), draw.choice([1, 2, 8, 16])),
            draw.choice([1.0, 0.0, 2.0, 0.6, -0.5]),
            draw.choice([False, True, "never"]),
        )
        ended_early += replay(theirs, device)
    assert ended_early > 3


def record_distilgpt2():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(["The history of the", "Once upon a time"], return_tensors="pt").input_ids
    return record(model, prompts, 4, 20, [tokenizer.eos_token_id, *tokenizer.encode(".")])


def test_a_pretrained_models_logits(device):
    """Offline, LATHE_TEST_RECORDING may name a `torch.save` of `record_distilgpt2()`."""
    path = os.environ.get("LATHE_TEST_RECORDING")
    try:
        theirs = torch.load(path) if path else record_distilgpt2()
    except OSError as error:
        pytest.skip(f"distilgpt2 is not at hand: {error}")
    replay(theirs, device)


def test_slots_options_and_the_indirection_table(device):
    search = lathe.BeamSearch(3, 2, 5, positions=8, device=device, end_ids=1)
    search.reset([2, 0], max_new_tokens=[1, 2], early_stopping=["never", True], prompt_lengths=3)
    logits = torch.randn(2, 2, VOCABULARY, device=device)
    logits[..., 1] = -9
    assert search.step(logits, [0, 2]).done.tolist() == [False, True]
    step = search.step(logits[:1], [0], stop=torch.tensor([True], device=device))
    assert step.done.tolist() == [True] and search.finalize().counts.tolist() == [1, 0, 1]
    assert search.indirection[2, :, 3].tolist() == [0, 1] and not search.indirection[1].any()
    for call, message in [
        (lambda: lathe.BeamSearch(1, 1025, 5, device=device), "beams must be from 1 to 1024"),
        (lambda: search.reset(early_stopping="soon"), "early_stopping must be"),
        (lambda: search.reset(max_new_tokens=6), "from 1 to 5"),
        (lambda: search.reset(length_penalty=[1.0, 2.0]), "one for all 3 slots or for each"),
        (lambda: search.step(logits.view(4, -1)), "4 requests, for 3 slots"),
        (lambda: lathe.log_softmax_topk(logits, 0), "k must not be 0"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=message):
            call()


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_reused_slot_starts_as_the_constructor_made_it(device, as_tensor):
    options = {"end_ids": [[5], [0, 7]], "max_new_tokens": [3, 6], "length_penalty": 0.3}
    fresh, reused = (
        lathe.BeamSearch(2, 4, 8, positions=20, device=device, prompt_lengths=length, **options)
        for length in (10, 2)
    )
    logits = torch.randn(6, 2, 4, VOCABULARY, device=device)
    logits[2, ..., 7] = 9
    for row in logits:
        reused.step(row)
    reused.reset([0], end_ids=torch.tensor(2), max_new_tokens=8, without_pool=True)
    reused.reset(torch.tensor([1, 0], device=device) if as_tensor else [1, 0], prompt_lengths=10)
    for row in logits:
        assert all(map(torch.equal, fresh.step(row), reused.step(row)))
        assert torch.equal(fresh.indirection, reused.indirection)
    assert all(map(torch.equal, fresh.finalize(results=4), reused.finalize(results=4)))
    assert fresh.finalize().lengths.tolist() == [[3], [3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slots": [2]}, "slots must be from 0 to 1, got 2"),
        ({"slots": [-1]}, "slots must be from 0 to 1, got -1"),
        ({"slots": [False, True]}, "slots must hold ints, got False"),
        ({"slots": [1, 1]}, "slots must all be different"),
        ({"slots": 1}, "slots must be a list"),
        ({"max_new_tokens": [1, 9]}, "from 1 to 8, got 9"),
        ({"max_new_tokens": 2.5}, "must hold ints"),
        ({"prompt_lengths": -1}, "prompt_lengths must be from 0"),
        ({"length_penalty": float("nan")}, "must be finite"),
        ({"end_ids": torch.tensor([1.5])}, "must hold ints"),
    ],
)
def test_what_the_host_can_see_of_slots_and_options_is_checked(device, arguments, message):
    search = lathe.BeamSearch(2, 4, 8, device=device)
    with pytest.raises(lathe.ArgumentError, match=message):
        search.reset(**arguments)
    if "slots" in arguments:
        with pytest.raises(lathe.ArgumentError, match=message):
            search.step(torch.randn(2, 4, VOCABULARY, device=device), arguments["slots"])


@pytest.mark.parametrize("compiles", [False, True])
def test_log_softmax_topk_agrees_with_pytorch(device, compiles):
    logits, bias = 3 * torch.randn(2, 3, 1001, device=device), torch.randn(1001, device=device)
    function = lathe.log_softmax_topk
    if compiles:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    log_probs, tokens = function(logits, 5, bias, bias_place="after")
    expected = (logits.double().log_softmax(-1) + bias).topk(5)
    assert torch.equal(tokens, expected.indices)
    torch.testing.assert_close(log_probs, expected.values.float())


def test_calls_whose_workspaces_grow_and_shrink(device):
    for rows in (1, 1, 40, 3, 0, 41):
        logits = 3 * torch.randn(rows, 1001, device=device)
        assert torch.equal(lathe.log_softmax_topk(logits, 5)[1], logits.topk(5).indices)


def test_no_workspace_outlives_a_call_even_a_refused_one(device):
    def held():
        gc.collect()
        return (
            torch.cuda.memory_allocated()
            if device == "cuda"
            else len(emulation.cpu_tensors.workspaces)
        )

    logits = torch.randn(3, 1001, device=device)
    before = held()
    lathe.log_softmax_topk(logits, 5)
    with pytest.raises(lathe.ArgumentError, match="rounds=2"):
        lathe.log_softmax_topk(logits, 5, config="rounds=2")
    assert held() == before


def test_log_softmax_topk_takes_its_outputs(device):
    logits = torch.randn(3, 1001, device=device)
    expected = lathe.log_softmax_topk(logits, 5)
    given = {"log_probs": torch.zeros_like(expected[0]), "tokens": expected[1].int() * 0}
    got = lathe.log_softmax_topk(logits, 5, **given)
    for ours, buffer, theirs in zip(got, given.values(), expected, strict=True):
        assert ours is buffer and (ours == theirs).all()
    with pytest.raises(lathe.ArgumentError, match=r"log_probs must have the shape \[3, 4\]"):
        lathe.log_softmax_topk(logits, 4, **given)


def test_without_a_pool_a_finished_beam_stays(device):
    logits = torch.randn(1, VOCABULARY, device=device)
    logits[0, 1] = 9

    def first_token(**options):
        search = lathe.BeamSearch(1, 2, 5, device=device, end_ids=1, **options)
        return search.step(logits, config="threads=128").tokens[0, 0].item()

    assert first_token(without_pool=True) == 1 != first_token()


@pytest.mark.gpu
def test_a_whole_loop_is_one_graph():
    table = 3 * torch.randn(VOCABULARY, VOCABULARY, device="cuda")

    def decode(search):
        step = search.step(table[:2])
        for _ in range(9):
            step = search.step(table[step.tokens])
        return search.finalize(results=4)

    expected = decode(lathe.BeamSearch(2, 4, 10, end_ids=7))
    search, graph = lathe.BeamSearch(2, 4, 10), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = decode(search)
    for _ in range(2):
        search.reset(end_ids=7)
        graph.replay()
        assert all(map(torch.equal, found, expected))
