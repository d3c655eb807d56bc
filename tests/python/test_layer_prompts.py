"""The layer on batches with prompts, against its separate ops."""

from itertools import accumulate

import pytest

import lathe

torch = pytest.importorskip("torch")

from tests.python.test_channel_decay import KimiLayer  # noqa: E402
from tests.python.test_delta_layer import GUARD, SLOTS, SMALL, Layer  # noqa: E402


def tensors(device, **lists):
    return {name: torch.tensor(values, device=device) for name, values in lists.items()}


def copy_of(memory):
    return {name: tensor.clone() for name, tensor in memory.items()}


@pytest.mark.parametrize("kimi", [False, True])
def test_prompts_and_single_tokens_give_what_the_separate_ops_give(device, kimi):
    layer = KimiLayer(device) if kimi else Layer(device, SMALL)
    layer.rule = lathe.gated_delta_prefill
    layer.check(2, 70, gate_mode="sigmoid", indices=[4, 1])
    layer.check(
        150,
        cu_seqlens=[0, 1, 3, 3, 20, 150],
        indices=[5, 2, 7, -1, 0],
        has_initial_state=[True, False, True, True, True],
        checkpoint_offsets=[0, 0, 0, 0, 64],
        checkpoint_indices=[0, 0, 0, 0, 9],
        rounding="twice",
    )


WIDE = (1, 2, 32, 72)
CROWD, MEAN_LENGTH = 34, 256  # for which a block holds a whole head, and prefill takes the norm


def in_a_crowd(layer, lengths, slots):
    """Rows and a batch. The other sequences are empty, and the other rows in none."""
    layer.rule, others = lathe.gated_delta_prefill, CROWD - len(lengths)
    starts = [0, *accumulate(lengths + [0] * others)]
    batch = tensors(layer.device, cu_seqlens=starts, indices=slots + [-1] * others)
    return layer.rows(CROWD * MEAN_LENGTH), batch


@pytest.mark.parametrize(
    "sizes", [WIDE, pytest.param((16, 32, 128, 128), marks=pytest.mark.gpu)], ids=str
)
def test_the_norm_inside_prefill_gives_what_the_separate_ops_give(device, sizes):
    problem = dict(zip(("key_heads", "value_heads", "key_dim", "value_dim"), sizes, strict=True))
    problem |= {"dtype": "bf16", "sequences": CROWD, "length": MEAN_LENGTH}
    plan = lathe.explain("gated_delta_layer", plan_only=True, **problem)
    is_inside = any("layer_prefill" in kernel["name"] for kernel in plan["kernels"])
    assert is_inside == (plan["target"] == "sm_90")

    layer = Layer(device, sizes)
    rows, batch = in_a_crowd(layer, [130, 70, 3, 1, 96], [4, -1, 2, 0, 6])
    theirs, out = copy_of(layer.memory), torch.full_like(rows[1], GUARD)
    layer.fused(layer.memory, rows, out=out, rounding="twice", **batch)
    expected = layer.apart(theirs, [row[:300] for row in rows], rounding="twice", **batch)
    torch.testing.assert_close(out[:300], expected, rtol=0.024, atol=1e-6)
    assert (out[:300] != expected).float().mean() < 0.02 and (out[300:] == GUARD).all()
    assert all(torch.equal(tensor, theirs[name]) for name, tensor in layer.memory.items())


@pytest.mark.parametrize("length", [200, 1100], ids=["checkpointed", "cut"])
def test_a_nan_in_half_of_a_head_spoils_no_earlier_token(device, length):
    layer = Layer(device, WIDE)
    rows, batch = in_a_crowd(layer, [length], [4])
    # The checkpoint takes the place of the state that the sequence began with.
    batch["checkpoint_offsets"] = 64 * (batch["indices"] > 0)
    batch |= {"checkpoint_indices": batch["indices"], "write_indices": batch["indices"] * 2}
    rows[0][length - 30, -1] = torch.nan
    theirs = copy_of(layer.memory)
    expected = layer.apart(theirs, [row[:length] for row in rows], **batch)
    got = layer.fused(layer.memory, rows, **batch)[:length]
    assert got[:-30].isfinite().all() and got[-30:, -1].isnan().all()
    for ours, other in [(got, expected), (layer.memory["pool"], theirs["pool"])]:
        torch.testing.assert_close(ours, other, rtol=0.03, atol=0.02, equal_nan=True)


def test_rows_in_no_sequence_are_not_written_and_padding_gives_zeros(device):
    layer = Layer(device, SMALL)
    rows, batch = layer.rows(60), tensors(device, cu_seqlens=[3, 30, 50], indices=[2, -1])
    for row in rows:
        row[30:] = torch.nan
    out = layer.fused(layer.memory, rows, out=torch.full_like(rows[1], GUARD), **batch)
    assert (out[:3] == GUARD).all() and (out[50:] == GUARD).all()
    assert out[3:30].isfinite().all() and not out[30:50].any()


@pytest.mark.parametrize("layout", ["slots", "columns", "pools"])
def test_prompts_among_drafts_give_what_two_calls_give(device, layout):
    layer = Layer(device, SMALL, columns=5 if layout == "columns" else 3)
    slots = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]
    batch = tensors(device, indices=slots, accepted=[2, 1, 3, 1])
    if layout == "pools":
        batch = tensors(device, indices=[0, 3, 6, 9], write_indices=[1, 1, 0, 0])
        for name, pool in [("draft_windows", "windows"), ("draft_pool", "pool")]:
            shape = Layer.views(layer.memory)[pool].shape[1:]
            layer.memory[name] = torch.zeros(2, 3, *shape).to(layer.memory[pool])
    # The second is a prompt, though no longer than the drafts.
    starts, rows, theirs = [0, 3, 5, 8, 90], layer.rows(90), copy_of(layer.memory)
    flags = tensors(device, cu_seqlens=starts, is_prompt=[False, True, False, True])
    got = layer.fused(layer.memory, rows, **batch, **flags)

    for n in range(4):
        span, own = slice(*starts[n : n + 2]), {k: t[n : n + 1] for k, t in batch.items()}
        memory, given = theirs, [row[None, span] for row in rows]
        if n % 2 == 1:
            own = tensors(device, indices=[slots[n][0]], is_prompt=[True])
            memory = {"windows": theirs["windows"][:, :4], "pool": theirs["pool"]}
        assert torch.equal(got[span], layer.fused(memory, given, **own)[0])
    assert all(torch.equal(tensor, theirs[name]) for name, tensor in layer.memory.items())


def test_with_batch_invariant_a_sequence_has_the_bits_that_it_has_alone(device):
    layer = Layer(device, SMALL)
    starts = [0, *range(9, 9 + SLOTS)]
    rows, alone = layer.rows(starts[-1]), copy_of(layer.memory)
    batch = tensors(device, cu_seqlens=starts, indices=list(range(SLOTS)))
    got = layer.fused(layer.memory, rows, batch_invariant=True, **batch)
    for n in range(2):
        span, own = slice(*starts[n : n + 2]), tensors(device, indices=[n])
        expected = layer.fused(
            alone, [row[None, span] for row in rows], batch_invariant=True, **own
        )
        assert torch.equal(got[span], expected[0])
    assert torch.equal(layer.memory["pool"][:2], alone["pool"][:2])


def test_a_prompt_is_quantised_as_its_result_would_be(device):
    layer = Layer(device, SMALL)
    rows, slots = layer.rows(1, 21), tensors(device, indices=[3])
    out = layer.fused(copy_of(layer.memory), rows, **slots)
    got = layer.fused(layer.memory, rows, quant="fp8_group", quant_group=64, **slots)
    scales = out.float().abs().amax(-1) / 448
    torch.testing.assert_close(got.scales.view_as(scales), scales)
    codes = (out / scales[..., None]).to(got.codes.dtype).float()
    assert (got.codes.float().view_as(out) != codes).float().mean() < 0.01


def test_bad_prompts_are_refused(device):
    layer = Layer(device, SMALL)
    offsets = {"checkpoint_offsets": [0, 0], "checkpoint_indices": [0, 0]}
    for batch, cause in [
        ({"indices": [0, 1], "is_prompt": [True]}, "is_prompt must have a row for each"),
        ({"indices": [[0, 1], [2, 3]], **offsets}, "checkpoints need is_prompt"),
        ({"indices": [0, 1], "checkpoint_offsets": [0, 0]}, "needs checkpoint_indices"),
        ({"indices": [0, 1], "checkpoint_indices": [0, 0]}, "needs checkpoint_offsets"),
    ]:
        with pytest.raises(lathe.ArgumentError, match=cause):
            layer.fused(layer.memory, layer.rows(2, 2), **tensors(device, **batch))
