"""Replay, against plain decode and float64. Rows that hold no record are NaN throughout."""

import pytest

import lathe

torch = pytest.importorskip("torch")

from tests.python.test_delta_layer import SLOTS, Layer  # noqa: E402

SMALL = (2, 4, 32, 40)
FULL = (16, 32, 128, 128)


def distance(got, exact):
    return ((got.double() - exact).norm() / exact.norm()).item()


class Rings:
    """Guards lie between the slots of each buffer. The cursors are by slot."""

    def __init__(self, device, sizes, length, drafts=0, dtype=torch.float32, **options):
        key_heads, heads, key_dim, value_dim = sizes
        self.length, self.rows = length, length + drafts
        shapes = {"ring_k": (key_heads, key_dim), "ring_u": (heads, value_dim), "ring_g": (heads,)}
        if options.pop("low_parts", False):
            shapes |= {"ring_k_low": shapes["ring_k"], "ring_u_low": shapes["ring_u"]}
        self.memory = {
            name: torch.full((SLOTS, count + 1, self.rows, *rest), torch.nan, device=device).to(
                dtype if rest else torch.float32
            )
            for name, (count, *rest) in shapes.items()
        }
        self.cursors = torch.zeros(SLOTS, dtype=torch.int32, device=device)
        self.starts = torch.zeros(SLOTS, dtype=torch.int64, device=device) if drafts else None
        self.stored = {name: tensor[:, :-1] for name, tensor in self.memory.items()} | options
        self.stored |= {"cursors": self.cursors, "ring_starts": self.starts}
        self.stored["cursors_by_slot"] = True
        self.stepping = self.stored | {"ring_length": length, "ring_drafts": drafts > 0}

    def advance(self, indices, **step):
        lathe.gated_delta_advance(
            self.cursors, self.rows, ring_length=self.length, ring_starts=self.starts,
            indices=indices, **step,
        )  # fmt: skip
        rows = torch.arange(self.rows, device=indices.device)
        ages = (rows - (0 if self.starts is None else self.starts[:, None])) % self.rows
        for tensor in self.memory.values():
            assert tensor[:, -1].isnan().all()
            tensor.transpose(1, 2)[ages >= self.cursors[:, None]] = torch.nan


class Twins:
    """The same sequences by replay, by plain decode and in float64."""

    def __init__(self, device, sizes, rings, head_map="grouped", state=torch.float32):
        self.device, self.sizes, self.rings, self.head_map = device, sizes, rings, head_map
        _, heads, key_dim, value_dim = sizes
        self.pool = torch.randn(SLOTS, heads, value_dim, key_dim, device=device).to(state)
        self.plain, self.exact = self.pool.clone(), self.pool.double()

    def draw(self, *tokens):
        key_heads, heads, key_dim, value_dim = self.sizes
        q, k = torch.randn(2, *tokens, key_heads, key_dim, device=self.device).bfloat16()
        v = torch.randn(*tokens, heads, value_dim, device=self.device).bfloat16()
        g, beta = torch.rand(2, *tokens, heads, device=self.device)
        return [q, k, v, -0.01 * g, beta]

    def decode(self, rows, pool, slots, **options):
        out = torch.full_like(rows[2], torch.nan, dtype=torch.float32)
        return lathe.gated_delta_decode(
            *rows, l2norm=True, head_map=self.head_map, pool=pool, indices=slots, out=out, **options
        )

    def in_float64(self, rows, state):
        """Returns the outputs, and the state after each token."""
        q, k, v, g, beta = (tensor.double() for tensor in rows)
        heads, count = torch.arange(v.shape[2], device=self.device), k.shape[2]
        of_keys = heads % count if self.head_map == "cyclic" else heads * count // len(heads)
        q, k = ((x * (x.square().sum(-1, True) + 1e-6).rsqrt())[:, :, of_keys] for x in (q, k))
        states = []
        for t in range(v.shape[1]):
            state = g[:, t, :, None, None].exp() * state
            u = beta[:, t, :, None, None] * (v[:, t, :, :, None] - state @ k[:, t, :, :, None])
            states.append(state := state + u * k[:, t, :, None])
        states = torch.stack(states, 1)
        return (states @ q[..., None])[..., 0] * k.shape[-1] ** -0.5, states

    def step(self, slots, rows=None, accepted=None, forced=None):
        """Returns the outputs of replay, of plain decode and of float64."""
        rows = rows or self.draw(len(slots), 1)
        slots, tokens = torch.tensor(slots, device=self.device), rows[0].shape[1]
        step = {"force_flush": None if forced is None else torch.tensor(forced, device=self.device)}
        got = self.decode(rows, self.pool, slots, **self.rings.stepping, **step)
        kept = torch.tensor(accepted or [tokens] * len(slots), device=self.device)
        self.rings.advance(slots, tokens=tokens, accepted=kept if accepted else None, **step)

        drafts = self.plain.new_empty(SLOTS, tokens, *self.plain.shape[1:])
        plain = self.decode(rows, self.plain, slots, draft_pool=drafts)
        is_real = slots >= 0
        slots, kept = slots[is_real], kept[is_real]
        self.plain[slots] = drafts[slots, kept - 1]
        exact, states = self.in_float64([row[is_real] for row in rows], self.exact[slots])
        self.exact[slots] = states[torch.arange(len(slots)), kept - 1]
        assert not got[~is_real].any()
        return got[is_real], plain[is_real], exact

    def flushed(self):
        pool, slots = self.pool.clone(), torch.arange(SLOTS, device=self.device)
        lathe.gated_delta_flush(pool, slots, head_map=self.head_map, **self.rings.stored)
        return pool


def shuffled_batch(step):
    """Slots come and go, so each has a cursor of its own. One row is padding."""
    slots = torch.randperm(5)[: 3 + step % 2].tolist()
    return [*slots[:2], -1, *slots[2:]]


@pytest.mark.parametrize(
    ("sizes", "length", "head_map"),
    [(SMALL, 1, "grouped"), (SMALL, 16, "cyclic"), (SMALL, 21, "grouped"),
     ((1, 2, 128, 128), 3, "grouped"), ((1, 1, 256, 8), 3, "grouped"),
     ((3, 3, 8, 72), 3, "grouped")],
    ids=str,
)  # fmt: skip
def test_invariant_replay_has_the_bits_of_plain_decode(device, sizes, length, head_map):
    twins = Twins(device, sizes, Rings(device, sizes, length, batch_invariant=True), head_map)
    most = 0
    for step in range(2 * length + 3):
        got, plain, _ = twins.step(shuffled_batch(step))
        assert torch.equal(got, plain)
        most = max(most, twins.rings.cursors.max().item())
    assert most == length - 1 and torch.equal(twins.flushed(), twins.plain)


def test_a_forced_flush_at_every_cursor(device):
    twins = Twins(device, SMALL, Rings(device, SMALL, 12))
    slots = list(range(12))
    for step in slots:
        before = twins.pool.clone()
        got, _, exact = twins.step(slots, forced=[slot == step for slot in slots])
        assert distance(got, exact) < 1e-6 and distance(twins.pool[step], twins.exact[step]) < 1e-6
        assert (twins.pool != before).flatten(1).any(1).nonzero().tolist() == [[step]]


@pytest.mark.parametrize(
    ("sizes", "steps"), [(SMALL, 70), pytest.param(FULL, 4096, marks=pytest.mark.gpu)], ids=str
)
def test_fp32_records_are_as_accurate_as_plain_decode(device, sizes, steps):
    twins = Twins(device, sizes, Rings(device, sizes, 20))
    results = [twins.step(shuffled_batch(step)) for step in range(steps)]
    got, plain, exact = map(torch.cat, zip(*results[-40:], strict=True))
    assert distance(got, exact) < min(1.2 * distance(plain, exact), 2e-6)
    assert distance(twins.flushed(), twins.exact) < 1.2 * distance(twins.plain, twins.exact)


@pytest.mark.parametrize(
    ("state", "record", "low_parts", "limit"),
    [("float32", "float16", False, 3e-4), ("float32", "bfloat16", False, 2e-3),
     ("float32", "bfloat16", True, 1e-5), ("bfloat16", "bfloat16", False, 4e-3)],
)  # fmt: skip
def test_16_bit_records(device, state, record, low_parts, limit):
    rings = Rings(device, SMALL, 16, dtype=getattr(torch, record), low_parts=low_parts)
    twins = Twins(device, SMALL, rings, state=getattr(torch, state))
    got, _, exact = map(torch.cat, zip(*(twins.step([1, 2]) for _ in range(24)), strict=True))
    assert distance(got, exact) < limit


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("strong", [-2661, -torch.inf])
def test_weak_gates_after_a_strong_one_and_values_beyond_fp16(device, strong, summed):
    twins = Twins(device, SMALL, Rings(device, SMALL, 8, summed_gates=summed))
    for step in range(10):
        rows = twins.draw(2, 1)
        rows[2] *= 1e6
        rows[3][step == 1] = strong
        got, _, exact = twins.step([3, 0], rows)
        assert distance(got, exact) < (2e-5 if summed else 1e-6)


@pytest.mark.parametrize("options", [{"batch_invariant": True}, {"summed_gates": True}], ids=str)
def test_drafts_of_which_every_count_is_accepted(device, options):
    rings = Rings(device, SMALL, 6, drafts=5, **options)
    twins, starts = Twins(device, SMALL, rings), set()
    for step in range(11):
        accepted = [1 + step % 5, 5 - step % 5, 1, 5, 1]
        forced = [False, step == 6, False, False, False]
        got, plain, exact = twins.step([4, 2, -1, 7, 0], twins.draw(5, 5), accepted, forced)
        assert distance(got, exact) < 1e-6
        assert "summed_gates" in options or torch.equal(got, plain)
        starts.add(rings.starts[7].item())
    assert len(starts) > 8 and distance(twins.flushed(), twins.exact) < 1e-6


def test_several_tokens_that_are_no_drafts(device):
    twins = Twins(device, SMALL, Rings(device, SMALL, 8, batch_invariant=True))
    for tokens, cursor in [(3, 3), (4, 7), (2, 0), (11, 0), (7, 7)]:
        got, plain, _ = twins.step([5], twins.draw(1, tokens))
        assert torch.equal(got, plain) and twins.rings.cursors[5] == cursor


def test_cursors_by_row_and_rings_apart_from_their_states(device):
    twins = Twins(device, SMALL, Rings(device, SMALL, 4))
    slots, ring_slots, starts = (
        torch.tensor(values, device=device) for values in ([9, 3], [1, 0], [0, 1, 3])
    )
    # Rows come before heads, and each head has keys of its own.
    shapes = {"ring_k": (32,), "ring_u": (40,), "ring_g": ()}
    rings = {
        name: torch.full((2, 4, 4, *rest), torch.nan, device=device).transpose(1, 2)
        for name, rest in shapes.items()
    }
    cursors = torch.zeros(2, dtype=torch.int64, device=device)
    for expected in ([1, 2], [2, 0], [3, 2], [0, 0]):
        rows = twins.draw(3)
        got = twins.decode(
            rows, twins.pool, slots, cu_seqlens=starts, cursors=cursors, ring_indices=ring_slots,
            batch_invariant=True, **rings,
        )  # fmt: skip
        lathe.gated_delta_advance(cursors, 4, cu_seqlens=starts)
        assert torch.equal(got, twins.decode(rows, twins.plain, slots, cu_seqlens=starts))
        assert cursors.tolist() == expected
    assert torch.equal(twins.pool, twins.plain)


def test_a_prefill_after_a_flush_and_a_copy_that_leaves_the_ring(device):
    twins = Twins(device, SMALL, Rings(device, SMALL, 16, batch_invariant=True))
    for _ in range(5):
        twins.step([2])
    slot, copy = torch.tensor([[2], [6]], device=device)
    stale = twins.pool[2].clone()
    lathe.gated_delta_flush(twins.pool, slot, write_indices=copy, **twins.rings.stored)
    assert torch.equal(twins.pool[2], stale) and torch.equal(twins.pool[6], twins.plain[2])
    lathe.gated_delta_flush(twins.pool, slot, **twins.rings.stored)
    twins.rings.cursors[2] = 0
    rows = twins.draw(1, 70)
    for pool in (twins.pool, twins.plain):
        lathe.gated_delta_prefill(*rows, l2norm=True, pool=pool, indices=slot)
    got, plain, _ = twins.step([2])
    assert torch.equal(got, plain)


@pytest.mark.parametrize("drafts", [0, 2])
def test_wild_cursors_stay_within_their_rings(device, drafts):
    twins = Twins(device, SMALL, Rings(device, SMALL, 4, drafts))
    rings, slots = twins.rings, torch.arange(1, 6, device=device)
    wild = torch.tensor([-1, -(2**31), 2**31 - 1, 7, 4], device=device)
    rings.cursors[slots] = wild.int()
    if drafts:
        rings.starts[slots] = wild.flip(0) * 2**20
    twins.decode(twins.draw(5, 2), twins.pool, slots, **rings.stepping)
    assert all(tensor[[0, 6]].isnan().all() for tensor in rings.memory.values())
    rings.advance(slots, tokens=2, accepted=wild * 2**20 if drafts else None)
    assert torch.equal(twins.pool[[0, 6]], twins.plain[[0, 6]]) and not rings.cursors[[0, 6]].any()


def test_drafts_that_do_not_fit_give_nan_and_change_nothing(device):
    twins = Twins(device, SMALL, Rings(device, SMALL, 4, drafts=2))
    rings = twins.rings
    twins.step([1, 2], twins.draw(2, 4), [4, 4])
    before = [tensor.clone() for tensor in (twins.pool, *rings.memory.values())]
    slots, starts = torch.tensor([1, 2], device=device), torch.tensor([0, 3, 4], device=device)
    out = twins.decode(
        twins.draw(4), twins.pool, slots, cu_seqlens=starts, **rings.stepping,
        ring_indices=torch.tensor([1, SLOTS], device=device),
    )  # fmt: skip
    assert out.isnan().all()
    for old, new in zip(before, (twins.pool, *rings.memory.values()), strict=True):
        torch.testing.assert_close(new, old, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("sizes", "config"),
    [((2, 4, 32, 64), None), ((2, 4, 32, 64), "threads=64,rows=4,heads=1"),
     pytest.param(FULL, None, marks=pytest.mark.gpu)],
    ids=str,
)  # fmt: skip
def test_the_layer_has_its_own_bits_with_replay(device, sizes, config):
    layer, rings = Layer(device, sizes), Rings(device, sizes, 3, batch_invariant=True)
    replayed = {name: tensor.clone() for name, tensor in layer.memory.items()}
    for step in range(7):
        slots = torch.tensor(shuffled_batch(step), device=device)
        rows, batch = layer.rows(len(slots)), {"indices": slots, "config": config}
        got = layer.fused(replayed, rows, **batch, **rings.stepping)
        rings.advance(slots)
        assert torch.equal(got, layer.fused(layer.memory, rows, **batch))
    assert torch.equal(replayed["windows"], layer.memory["windows"])
    assert not torch.equal(replayed["pool"], layer.memory["pool"])


def test_the_layers_drafts_need_one_slot(device):
    sizes = (2, 4, 32, 64)
    layer, rings = Layer(device, sizes, columns=5), Rings(device, sizes, 4, 3, batch_invariant=True)
    replayed = {name: tensor.clone() for name, tensor in layer.memory.items()}
    table = torch.tensor([[1, 2, 3], [6, 5, 4]], device=device)
    accepted = torch.ones(2, dtype=torch.int32, device=device)
    for step in range(6):
        rows = layer.rows(2, 3)
        got = layer.fused(replayed, rows, indices=table[:, 0], accepted=accepted, **rings.stepping)
        assert torch.equal(got, layer.fused(layer.memory, rows, indices=table, accepted=accepted))
        accepted = torch.tensor([1 + step % 3, 3 - step % 3], device=device)
        rings.advance(table[:, 0], tokens=3, accepted=accepted)


@pytest.mark.gpu
def test_a_graph_replays_whole_rings(device):
    twins = Twins(device, FULL, Rings(device, FULL, 16, batch_invariant=True))
    rows, slots = twins.draw(3, 1), torch.full((3,), -1, device=device)

    def step():
        out = twins.decode(rows, twins.pool, slots, **twins.rings.stepping)
        lathe.gated_delta_advance(twins.rings.cursors, 16, indices=slots)
        return out

    step()
    assert not twins.rings.cursors.any()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for _ in range(60):
        slots.copy_(torch.randperm(4)[:3])
        for row, new in zip(rows, twins.draw(3, 1), strict=True):
            row.copy_(new)
        graph.replay()
        assert torch.equal(out, twins.decode(rows, twins.plain, slots))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"ring_g": None}, "ring_g is absent"),
        (lambda a: dict.fromkeys(["ring_k", "ring_u", "ring_g"]), "cursors needs ring_k"),
        (lambda a: {"ring_u": a["ring_u"][:, :, 1:]}, "ring_u must have the shape"),
        (lambda a: {"ring_u": a["ring_u"].half()}, "ring_u must have the dtype fp32"),
        (lambda a: {"ring_k": a["ring_k"][:, :1]}, "ring_k must have the shape"),
        (lambda a: {"cursors": None}, "replay needs cursors"),
        (lambda a: {"cursors_by_slot": False}, "cursors must have the shape"),
        (lambda a: {"ring_length": 5}, "ring_length must be from 1 to the ring's 4 rows"),
        (lambda a: {"ring_drafts": True}, "need ring_starts and ring_length"),
        (lambda a: {"gate_form": "linear"}, "the gate_form log, raw or bounded"),
        (lambda a: {"has_initial_state": a["cursors"][:2] > 0}, "has_initial_state does not go"),
        (lambda a: {"force_flush": a["cursors"]}, "force_flush must have the shape"),
    ],
    ids=range(12),
)
def test_bad_arguments_are_named_and_change_nothing(device, change, message):
    twins = Twins(device, SMALL, Rings(device, SMALL, 4))
    arguments, slots = twins.rings.stepping, torch.tensor([1, 2], device=device)
    with pytest.raises(lathe.ArgumentError, match=message):
        twins.decode(twins.draw(2, 1), twins.pool, slots, **arguments | change(arguments))
    assert torch.equal(twins.pool, twins.plain)
    assert all(tensor.isnan().all() for tensor in twins.rings.memory.values())
