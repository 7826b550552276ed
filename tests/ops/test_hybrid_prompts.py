"""The commands on the prompts of a Mamba hybrid, whose partial tails lie beside the path of its chunks."""

import numpy as np
import pytest

from kvpool.namespace import Namespace
from kvpool.namespace.namespace import SharingTerms, layout_facts
from kvpool.namespace.registry import NamespaceRecord, write_record
from kvpool.sharing.chunk_ids import ChunkChain, PromptContext
from kvpool.sharing.stored_layout import StoredLayout, StoredSection
from kvpool.store import StoreCapabilities
from kvpool.testing import save
from kvpool.tools.prompts import lookup
from kvpool.transfer.tails import tail_key
from kvpool.utils import plugins
from tests.ops.test_prompts import Model, flood, ids, pool, tiered  # noqa: F401

BLOCK, UNIT = 64, 16


class Hybrid:
    """Writes as an engine would whose kernel keeps only the state of a prompt's tail."""

    def __init__(self, store):
        sections = [StoredSection(0, n, (n,), 1, BLOCK, 1024, window) for n, window in enumerate((None, 1))]
        layout = StoredLayout(2, BLOCK, tuple(sections))
        facts = {"tag": "", "layers": "2", "weights": "hybrid"} | layout_facts(layout)
        self.store, self.namespace = store, Namespace(facts, "org/hybrid", SharingTerms.of(facts, layout))
        self.suffixes = [suffix for section in sections for suffix in layout.suffixes(section)]
        assert write_record(store, NamespaceRecord.of(self.namespace))

    def keys(self, tokens):
        """Returns the objects of the prompt's attention, and those of its tail."""
        tokens, end = np.array(tokens), (len(tokens) - 1) // UNIT * UNIT
        chunks = ChunkChain(self.namespace.id, BLOCK, PromptContext()).extend(tokens[:end])
        start, previous = len(chunks) * BLOCK, chunks[-1] if chunks else None
        tail = tail_key(self.namespace.id, PromptContext(), previous, start, tokens[start:end])
        return [chunk + self.suffixes[0] for chunk in chunks], [tail + suffix for suffix in self.suffixes]

    def save(self, *prompts):
        for attention, tail in map(self.keys, prompts):
            save(self.store, attention + tail)

    def has_tails(self, *prompts):
        return [any(self.store.exists(self.keys(tokens)[1])) for tokens in prompts]


def test_forget_removes_the_tails_of_a_conversations_earlier_turns(pool):  # noqa: F811
    model, tokens = Hybrid(pool.store), ids(300)
    model.save(*(turns := [tokens[:40], tokens[:150], tokens]))
    assert [pool.json("lookup", turn)["tokens"] for turn in turns] == [32, 144, 288]
    assert pool.json("forget", tokens)["kept_tokens"] == 0
    assert model.has_tails(*turns) == [False] * 3 and not any(pool.store.exists(model.keys(tokens)[0]))


@pytest.mark.parametrize(
    ("options", "due"), [([], [True, False, False, True]), (["--keep", 100], [False] * 4)]
)
def test_forget_spares_the_tails_within_the_head_that_it_keeps(pool, options, due):  # noqa: F811
    model, system = Hybrid(pool.store), ids(140)
    ours = system + ids(160)
    model.save(*(prompts := [system[:90], ours[:170], ours, system + ids(30)]))
    pool("forget", ours, *options)
    assert model.has_tails(*prompts) == due


@pytest.mark.parametrize(("is_distant", "due"), [(False, 32), (True, 0)])
def test_a_lookup_asks_a_tier_that_the_settings_make_distant_as_an_engine_would(
    pool,  # noqa: F811
    monkeypatch,
    is_distant,
    due,
):
    """An engine does not search a distant tier for an earlier turn's tail in the first chunk."""

    def capabilities(settings):
        return StoreCapabilities(lookup_seconds=float(is_distant and bool(settings.section("disk").paths)))

    monkeypatch.setattr(plugins.load("stores", "disk"), "capabilities", capabilities)
    model, tokens = Hybrid(pool.store), ids(100)
    model.save(tokens[:40])
    assert pool.json("lookup", tokens)["tokens"] == lookup(pool.store, tokens)["tokens"] == due


def test_prefetch_and_pin_take_the_tail_of_an_earlier_turn_on_which_the_hit_ends(pool):  # noqa: F811
    model, tokens = Hybrid(pool.store), ids(300)
    model.save(tokens[:150])
    flood(Model(pool.store))
    assert pool.json("lookup", tokens, "--model", "hybrid")["tokens_by_tier"] == {"memory": 0, "disk": 144}
    assert pool.json("prefetch", tokens, "--model", "hybrid")["tokens_by_tier"] == {"memory": 144, "disk": 0}
    pool("pin", tokens, "--model", "hybrid")
    assert pool.pins()[0]["bytes_in_memory"] == 4 * 1024
