"""The fused layer, against the three ops that it stands for."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import lathe

torch = pytest.importorskip("torch")

SLOTS = 13
GUARD = 3.0


class Layer:
    """Seeded weights and pools, with guards between the states."""

    def __init__(self, device, sizes, width=4, columns=3, dtype=torch.bfloat16, wide=None, **kinds):
        self.key_heads, self.heads, self.key_dim, self.value_dim = sizes
        self.device, self.dtype, self.rule = device, dtype, lathe.gated_delta_decode
        self.parts = [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]
        channels = sum(self.parts)
        self.weights = {
            "conv_weight": self.normal(channels, width).to(wide or dtype) / 2,
            "conv_bias": None if wide is None else self.normal(channels).to(wide),
            "A_log": self.normal(self.heads).float() - 3,
            "dt_bias": self.normal(self.heads),
            "norm_weight": self.normal(self.value_dim).to(wide or dtype),
        }
        self.memory = {
            "windows": self.normal(SLOTS, columns + 1, channels),
            "pool": torch.randn(SLOTS, self.heads + 1, self.value_dim, self.key_dim, device=device)
            .to(kinds.get("state", torch.float32)),
        }  # fmt: skip

    def normal(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def rows(self, *tokens):
        """x and z are columns of one projection, and the gates of another."""
        packed = self.normal(*tokens, sum(self.parts) + self.parts[2])
        z = packed[..., sum(self.parts) :].unflatten(-1, (self.heads, -1))
        return packed[..., : sum(self.parts)], z, *self.normal(*tokens, 2 * self.heads).chunk(2, -1)

    @staticmethod
    def views(memory):
        drafts = {name: tensor for name, tensor in memory.items() if name.startswith("draft")}
        return {"windows": memory["windows"][:, :-1].mT, "pool": memory["pool"][:, :-1], **drafts}

    def fused(self, memory, rows, **options):
        return lathe.gated_delta_layer(*rows, **self.weights, **self.views(memory), **options)

    def apart(self, memory, rows, config=None, gate_mode="silu", rounding="once", **options):
        (x, z, g, beta), weights, views = rows, self.weights, self.views(memory)
        rule = {n: options.pop(n) for n in ("head_map", "double_beta", "scale") if n in options}
        rule["gate_form"] = "bounded" if "lower_bound" in options else "raw"
        rule["lower_bound"] = options.pop("lower_bound", None)

        def states(pool, drafts):
            if "indices" not in options:
                return options | {"initial_state": views[pool], "final_state": views[pool]}
            given = {"draft_pool": views[drafts]} if drafts in views else {}
            return options | {"pool": views[pool], **given}

        windows = states("windows", "draft_windows")
        if "accepted" in options and views["windows"].shape[2] >= weights["conv_weight"].shape[1]:
            windows["indices"] = options["indices"][:, 0]
        x = lathe.causal_conv1d(
            x, weights["conv_weight"], weights["conv_bias"], silu=True, **windows
        )
        sizes = (self.key_dim, self.key_dim, self.value_dim)
        heads = (
            p.unflatten(-1, (-1, n)) for p, n in zip(x.split(self.parts, -1), sizes, strict=True)
        )
        out = self.rule(
            *heads, g, beta, A_log=weights["A_log"], dt_bias=weights["dt_bias"],
            l2norm=True, **rule, **states("pool", "draft_pool"),
        )  # fmt: skip
        return lathe.rms_norm(
            out, weights["norm_weight"], gate=z, gate_mode=gate_mode, rounding=rounding
        )

    def check(self, *tokens, **options):
        """One step. Windows and states must get the same bits; the norm has its own order."""
        options = {
            name: torch.tensor(value, device=self.device) if isinstance(value, list) else value
            for name, value in options.items()
        }
        rows, theirs = self.rows(*tokens), {n: t.clone() for n, t in self.memory.items()}
        expected = self.apart(theirs, rows, **options)
        room = torch.full((*tokens, self.heads + 1, self.value_dim), GUARD).to(expected)
        got = self.fused(self.memory, rows, out=room[..., :-1, :], **options)
        for name, tensor in self.memory.items():
            assert torch.equal(tensor, theirs[name]), name
        torch.testing.assert_close(got, expected, rtol=3 * torch.finfo(self.dtype).eps, atol=1e-6)
        assert (got != expected).float().mean() < 0.02 and (room[..., -1, :] == GUARD).all()
        return got


SMALL = (2, 4, 32, 64)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 4, 128, 128), {}),
        ((2, 6, 128, 128), {"head_map": "cyclic", "rounding": "twice"}),
        ((3, 3, 96, 40), {"gate_mode": "sigmoid", "double_beta": True, "scale": 0.3}),
        ((1, 4, 16, 256), {}),
        pytest.param((16, 32, 128, 128), {}, marks=pytest.mark.gpu),
        pytest.param((16, 64, 128, 128), {"head_map": "cyclic"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_steps_of_decoding(device, sizes, options):
    layer = Layer(device, sizes)
    for slots in ([5, 0, 2], [2, 5, SLOTS]):
        out = layer.check(3, indices=slots, first_valid_slot=1, **options)
        assert not out[slots.index(0) if 0 in slots else 2].any() and out[0].any()


def test_other_dtypes_and_widths(device):
    layer = Layer(device, SMALL, 7, 6, torch.float16, wide=torch.float32, state=torch.bfloat16)
    layer.check(2, 3, indices=[1, 4], write_indices=[7, 4], has_initial_state=[False, True])


# A whole family at once, in passes over a cluster, and in passes in one block.
@pytest.mark.parametrize(
    "config", [None, "threads=64,rows=1,heads=1", "threads=64,rows=4,heads=1,early=1"], ids=str
)
def test_ragged_sequences_of_several_rounds(device, config):
    if "rows=1" in str(config) and lathe.doctor()["gpus"][0]["target"].startswith("sm_8"):
        pytest.skip("needs clusters")
    layer = Layer(device, SMALL)
    batch = {"cu_seqlens": [0, 9, 9, 10, 14], "indices": [3, 8, -1, 6], "config": config}
    layer.check(14, write_indices=[3, 9, 1, 2], **batch)


@pytest.mark.gpu
def test_every_config_at_the_real_size(device):
    sizes = {"key_heads": 16, "value_heads": 32, "key_dim": 128, "value_dim": 128}
    explain = partial(lathe.explain, "gated_delta_layer", dtype="bf16", sequences=6, **sizes)
    configs = explain(plan_only=True)["configs"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda config: explain(config=config), configs))
    layer = Layer(device, sizes.values())
    for config in configs:
        layer.check(6, indices=[3, 8, -1, 6, 0, 12], config=config)
        layer.check(23, cu_seqlens=[0, *[19] * 5, 23], indices=[5, 1, 2, 4, 7, 9], config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(16, 48, 128, 128), (2, 4, 128, 128)], ids=str)
def test_bf16_states_at_real_sizes(device, sizes):
    layer = Layer(device, sizes, state=torch.bfloat16)
    for sequences in (1, 2, SLOTS):
        layer.check(sequences, indices=list(range(sequences)))


def test_dense_states(device):
    Layer(device, SMALL).check(SLOTS, 2)


@pytest.mark.parametrize("columns", [3, 5], ids=["a window in each slot", "one long window"])
def test_drafts(device, columns):
    layer = Layer(device, SMALL, columns=columns)
    slots = [[1, 2, 3], [6, 5, 4], [0, 0, 0], [7, 8, 9]]
    for accepted in ([1, 2, 1, 3], [3, 1, 1, 4], [-5, 2**40, 1, 1]):
        batch = {"indices": slots, "accepted": accepted, "first_valid_slot": 1}
        layer.check(11, cu_seqlens=[0, 3, 5, 8, 11], **batch)


def test_drafts_in_pools_of_their_own(device):
    layer = Layer(device, SMALL)
    layer.memory["draft_windows"] = layer.normal(3, sum(layer.parts), 5)
    layer.memory["draft_pool"] = layer.normal(3, 3, 4, 64, 32).float()
    layer.check(2, 3, indices=[4, 11], write_indices=[2, 0])


def test_padding_gives_zeros_whatever_its_rows_hold(device):
    layer = Layer(device, SMALL)
    rows = [torch.full_like(tensor, torch.nan) for tensor in layer.rows(2)]
    before = layer.memory["pool"].clone()
    out = layer.fused(layer.memory, rows, indices=torch.tensor([-1, SLOTS], device=device))
    assert not out.any() and torch.equal(layer.memory["pool"], before)


@pytest.mark.parametrize(
    "options",
    [{"quant": "fp8_group", "quant_group": 64}, {"quant": "mxfp8", "scale_layout": "swizzled"}],
    ids=lambda options: options["quant"],
)
def test_a_quantised_result_is_that_of_the_16_bit_one(device, options):
    layer = Layer(device, SMALL)
    slots = torch.tensor([4, -1, 2], device=device)
    codes, scales, out = layer.fused(
        layer.memory, layer.rows(3, 2), indices=slots, out=True, **options
    )
    # On ones and with no eps, a norm gives its weight.
    rows = out.view(6, -1)
    expected = lathe.rms_norm(torch.ones_like(rows), rows, 0, **options)
    for got, wanted in zip((codes, scales), expected, strict=False):
        assert torch.equal(got.view(torch.uint8).flatten(), wanted.view(torch.uint8).flatten())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"x": a["x"][:, 8:]}, "x must have heads of q and k of 32"),
        (lambda a: {"z": a["z"].half()}, "z must have the dtype bf16"),
        (lambda a: {"windows": a["windows"][1:]}, "windows must have the 13 slots"),
        (lambda a: {"windows": a["windows"][..., 1:]}, "windows must have the shape"),
        (lambda a: {"norm_weight": a["norm_weight"][8:]}, "norm_weight must have the shape"),
        (lambda a: {"accepted": a["indices"]}, "accepted needs indices with"),
        (lambda a: {"draft_pool": a["pool"][None]}, "must be given together"),
        (lambda a: {"quant": "fp8_token"}, "would span all key heads"),
        (lambda a: {"quant": "fp8_group"}, "multiple of 128, got 64"),
        (lambda a: {"out": a["z"]}, "out overlaps z"),
    ],
    ids=range(10),
)
def test_bad_arguments_are_named_and_change_nothing(device, change, message):
    layer = Layer(device, SMALL)
    before = {name: tensor.clone() for name, tensor in layer.memory.items()}
    arguments = dict(zip(("x", "z", "g", "beta"), layer.rows(2), strict=True))
    arguments |= layer.weights | layer.views(layer.memory)
    arguments["indices"] = torch.tensor([1, 2], device=device)
    with pytest.raises(lathe.ArgumentError, match=message):
        lathe.gated_delta_layer(**arguments | change(arguments))
    assert all(torch.equal(layer.memory[name], tensor) for name, tensor in before.items())
