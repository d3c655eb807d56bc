"""Patched models of transformers train as they did before."""

import copy
from unittest import mock

import pytest

import lathe

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from bench.models import TRAINED, build, to_bf16  # noqa: E402
from lathe.transformers import patch  # noqa: E402
from tests.python.test_transformers import baked  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("without_fla")


def gradient(model, tokens, **keywords):
    """Of all parameters, as one vector."""
    logits = model(tokens, use_cache=False, **keywords).logits.float()
    found = torch.autograd.grad(
        logits.logsumexp(-1).square().sum(), [*model.parameters()], allow_unused=True
    )
    return torch.cat([part.flatten().float() for part in found if part is not None])


def distance(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("model_type", TRAINED)
def test_gradients_are_as_close_to_fp32_as_before(device, baked, model_type):  # noqa: F811
    model = build(model_type, device, small=True).train()
    tokens = torch.randint(1000, (2, 70), device=device)
    exact, plain = gradient(model, tokens), gradient(to_bf16(model), tokens)
    if device == "cuda":
        baked(model.config, "--training")
    with (
        patch(model),
        mock.patch.object(lathe._native, "launch", wraps=lathe._native.launch) as launch,
    ):
        patched = gradient(model, tokens)
    needed = "mhc_fused_backward" if model_type == "deepseek_v4" else "gated_delta_backward"
    assert needed in [call.args[0] for call in launch.call_args_list]
    print(model_type, distance(plain, exact), distance(patched, exact))
    assert distance(patched, exact) <= 1.1 * distance(plain, exact) < 0.1


def test_a_packed_batch_gives_what_its_documents_give_alone(device):
    model = patch(build("qwen3_5_text", device, small=True)).model
    layer, lengths = model.model.layers[0].linear_attn, [2, 66, 5]
    x = torch.randn(1, sum(lengths), layer.hidden_size, device=device, requires_grad=True)
    bounds = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 66}
    with torch.autocast(device, torch.bfloat16):
        outs = layer(x, **packing), torch.cat([*map(layer, x.split(lengths, 1))], 1), layer(x)
    packed, alone, leaking = (torch.autograd.grad(out.square().sum(), x)[0] for out in outs)
    assert distance(packed, alone) < 0.01 < 0.1 < distance(leaking, alone)


def losses(model, batches):
    optimiser, found = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    for tokens in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


def counting(steps, length):
    """Each row counts in steps of its own, so earlier tokens tell the next."""
    start, stride = (torch.randint(1, most, (steps, 2, 1), device="cuda") for most in (1000, 4))
    return (start + stride * torch.arange(length, device="cuda")) % 1000


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", TRAINED)
def test_a_hundred_steps_follow_the_unpatched_loss(device, model_type):
    model, batches = build(model_type, device).train(), counting(100, 128)
    ours, theirs = losses(patch(copy.deepcopy(model)).model, batches), losses(model, batches)
    ours, theirs = (curve.view(10, 10).mean(1) for curve in (ours, theirs))
    print(model_type, ours.tolist(), theirs.tolist())
    assert theirs[-1] < theirs[0] / 2
    assert ((ours - theirs).abs() < 0.02 * theirs).all()


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", TRAINED)
def test_sharded_and_checkpointed_layers(device, model_type, tmp_path):
    from torch.distributed import fsdp

    plain, batches = build(model_type, device, small=True).train(), counting(4, 70)
    model = patch(copy.deepcopy(plain)).model
    model.gradient_checkpointing_enable()
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
        with mock.patch.object(lathe._native, "launch", wraps=lathe._native.launch) as launch:
            got = losses(model, batches)
    finally:
        torch.distributed.destroy_process_group()
    assert {"mhc_fused_backward", "gated_delta_backward"} & {
        c.args[0] for c in launch.call_args_list
    }
    assert distance(got, losses(plain, batches)) < 0.005
