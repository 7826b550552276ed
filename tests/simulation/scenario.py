"""From a seed to engines, their traffic and the faults that they meet."""

import hashlib
import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from vllm.v1.request import RequestStatus

from kvpool.connector.scheduler import window_rule
from kvpool.remote.header import is_intact
from tests.rig import Setup, prompt
from tests.rig.model import Text
from tests.rig.setups import plan
from tests.simulation.audit import TICK, pools_in
from tests.simulation.store import FAULTS
from tests.simulation.world import Speed, World, silence, simulated

FAMILIES = [
    *["dense", "mla", "window", "mamba"] * 2,
    "sparse",
    "compressed",
    "chunked",
    "mixed",
    "window_only",
]
LAYOUTS = ["LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
QUICK = range(200)
"""The seeds that the tests run."""
LONGEST = 150
"""Tokens in a prompt. Any one request fits in the smallest cache."""
LINKS = [math.inf, math.inf, 1e6, 5e4, 1e4]
"""Bytes in a second. The KV of a long prompt has about 10,000."""
FAST_LINK = 1e10
PATIENCE = 1500
"""Steps that the engines may take to finish, once the last request has arrived."""


def multi(*children, policy="fail"):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"connectors": list(children)},
    }


def simulate(seed, say=lambda line: None):
    """Raises on a violation. Returns counts of what happened, and a digest of all of it."""
    with silence(), World(seed) as world:
        scenario = Scenario(world, say)
        try:
            scenario.storm()
            scenario.calm()
            return scenario.counts(), scenario.trace.hexdigest()
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.simulation --seed {seed}")
            raise


def first_violation(seeds):
    """The first of these seeds that fails, and its error; None if all pass."""
    for seed in seeds:
        try:
            simulate(seed)
        except Exception as error:
            return seed, error
    return None


def _is_loading(result):
    return result.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


class Scenario:
    def __init__(self, world, say):
        self.world, self.random, self._say = world, world.random, say
        self.trace, self._counts = hashlib.sha256(), Counter()
        pick = self.random.choice
        world.delays = pick([[0], [0, 4 * TICK], [0, 0, 4 * TICK, 40 * TICK], [0] * 9 + [0.5]])
        world.eagerness, world.batch_bytes = pick([0, 0.3, 0.8]), pick([1, 2**12, 2**16])
        model = self._model()
        # The prompts are short, and all of their windows would be kept.
        world.patch(window_rule, "QUESTION_TOKENS", 8)
        world.patch(window_rule, "LONGEST_CHUNK", 16)
        shared = {"chunk_tokens": pick([16, 32, 64]), "byte_format": pick(["canonical"] * 3 + ["opaque"])}
        for _ in range(pick([1, 1, 2])):
            if world.engines and self._chance(0.4):  # It cuts its objects differently.
                model = replace(model, pp=pick([1, 2]))
                shared = shared | {"chunk_tokens": pick([16, 32, 48, 64])}
            setup, connector = self._setup(model), self._connector(shared)
            self._note(f"engine {len(world.engines)}: {setup} {connector}")
            speed, code = pick([None, Speed(5000, TICK), Speed(500, TICK)]), pick(["", "", "", "other"])
            world.engine(setup, connector, speed=speed, code=code)
        self._prompts = []

    def storm(self):
        world, left, steps = self.world, self.random.randint(5, 10), 0
        if self._chance(0.7):
            world.engines[-1].warm(prompt(self.random.choice([70, 130, LONGEST])))
        rate = self.random.choice([0, 0.02, 0.1])
        # Every call can fail or be late, and only some of them read.
        world.pool.rates = {
            f: rate * (1 if f in ("error", "late") else 3) for f in FAULTS if self._chance(0.4)
        }
        self._change_link(None)
        rate, upsets = self.random.choice([0.1, 0.3, 1]), self.random.choice([0, 0.05, 0.2])
        while left or world.tasks or any(engine.busy for engine in world.engines):
            if left and self._chance(rate):
                left -= 1
                self._arrive(self.random.choice(world.engines))
            if steps < 60 and self._chance(upsets):
                upset = [self._abort] * 4 + [self._reset] * 3
                upset += [self._evict, self._damage, self._restart, self._change_link]
                self.random.choice(upset)(self.random.choice(world.engines))
            for engine in world.engines if upsets and self._chance(0.1) else ():
                if any(map(_is_loading, engine.results.values())):
                    self._abort(engine)
            tokens = 0
            for number, engine in enumerate(world.engines):
                if engine.busy:
                    tokens += (scheduled := engine.step())
                    self._note(
                        f"engine {number} computes {scheduled}; {engine.blocks.get_num_free_blocks()} free"
                    )
            world.advance(TICK if tokens else self.random.choice([TICK, TICK, 40 * TICK]))
            steps += not left
            assert steps < PATIENCE, "The engines have stopped making progress."
        for engine in world.engines:
            world.audit.assert_clean(engine)

    def calm(self):
        """With the faults over, a prompt that one engine computes is a hit for each that shares with it."""
        world, pool = self.world, self.world.pool
        world.delays, pool.rates, pool.rate = [0], {}, FAST_LINK
        pool.evict([key for key, value in pool.objects.items() if not is_intact(key, memoryview(value))])
        writer = self.random.choice(world.engines)
        tokens = self.random.choice(self._prompts)
        world.advance(60)
        writer.forget()
        writer.generate(tokens)
        ours = pools_in(writer.connector)[0]
        for reader in world.engines:
            # A reader that has found the link slow declines one more hit, and probes the link meanwhile.
            # Of two pools, the first may then have a shorter hit than the second, and must catch up.
            for _ in range(1 + len(pools_in(reader.connector))):
                world.advance(60)
                reader.forget()
                before = reader.counters.copy()
                theirs, hit = pools_in(reader.connector)[0], reader.generate(tokens).external
            geometry = theirs.pool_config.cache_groups
            due = max(len(tokens) - max(1, geometry.lookahead_tokens), 0)
            due -= due % (reader.setup.match_unit or geometry.chunk_tokens)
            if (
                ours.scheduler.namespace == theirs.scheduler.namespace
                and ours.pool_config.saves_prompts
                and not any(each.pool_config.settings.audit_fraction for each in pools_in(reader.connector))
                and ours.pool_config.settings.max_held_fraction == 1
                and (
                    theirs.pool_config.settings.hold_memory > 2**20
                    or not theirs.pool_config.requires_prefetch
                )
            ):
                assert hit == due, f"{hit} tokens were loaded where {due} were due."
                self._counts["hits that were due" if reader is writer else "hits on another's work"] += (
                    due > 0
                )
            if (
                0 < hit == due
                and len(pools_in(reader.connector)) == 1
                and not theirs.pool_config.settings.audit_fraction
            ):
                self._burst(reader, tokens, reader.counters - before)
            world.audit.assert_clean(reader)
        if self._chance(0.3):
            self._crowd(writer)

    def _crowd(self, engine):
        """While no save moves, prompts need the blocks of the last. The audit sees any idling."""
        with self.world.paused("send"):
            for seed in range(10, 13):
                result = engine.add(prompt(LONGEST, seed))
                while not result.finish:
                    engine.step()
                    self.world.advance(TICK)
        engine.run()
        self.world.audit.assert_clean(engine)

    def _burst(self, reader, tokens, alone):
        """Several requests at once for a stored prompt load no more than one did, and save nothing."""
        if reader.setup.prefix_caching and reader.setup.family in ("dense", "mla", "sparse", "mixed"):
            reader.forget()
            before = reader.counters.copy()
            for _ in range(4):
                reader.add(tokens)
            reader.run()
            together = reader.counters - before
            assert together["bytes", "load"] == alone["bytes", "load"], "A burst loaded its prefix again."
            assert not together["saved_tokens"], "Stored tokens were saved again."
            self._counts["bursts that loaded once"] += 1

    def counts(self):
        world = self.world
        counts = (
            self._counts
            + world.audit.seen
            + Counter({f"fault: {k}": n for k, n in world.pool.struck.items()})
        )
        for engine in world.engines:
            counts["steps"] += engine.steps
            counts["requests"] += len(engine.results)
            counts["preemptions"] += sum(result.request.num_preemptions for result in engine.results.values())
            counts[f"tokens loaded: {engine.setup.family}"] += engine.counters["hit_tokens"]
            counts["hits on a tail"] += sum(
                bool(each.external and (each.local + each.external) % 16) for each in engine.results.values()
            )
            counts["stops"] += sum(each.finish == "stop" for each in engine.results.values())
            counts["failed loads"] += engine.counters["failures", "load"]
            counts["tokens declined"] += engine.counters["missed_tokens", "declined"]
            counts["tokens given back"] += engine.counters["dropped_tokens", "blocks_needed"]
            counts["tokens audited"] += engine.counters["audited_tokens"]
            counts["verdicts"] += engine.counters["comparisons"]
            assert not (engine.counters["audit_mismatches"] or engine.counters["comparisons", "mismatch"]), (
                "Equal KV was taken to differ."
            )
            counts["failed saves"] += engine.counters["failures", "save"]
        return counts

    def _chance(self, chance):
        return self.random.random() < chance

    def _note(self, line):
        self.trace.update(line.encode())
        self._say(f"{self.world.now:.3f} {line}")

    def _model(self):
        pick = self.random.choice
        family = pick(FAMILIES)
        # With Mamba and several MTP modules, vLLM itself can strand a prompt one token before a block's end.
        drafters = ["ngram", "eagle", "eagle" if family == "mamba" else "mtp"]
        return Setup(
            family,
            heads=pick([1, 2]),
            window=pick([20, 40]) if family not in ("dense", "mla", "sparse", "mamba") else 40,
            pp=2 if self._chance(0.15) else 1,
            speculation=pick([None] * 5 + drafters),
            match_unit=pick([None, 4, 8]) if family == "mamba" else None,
            state_checkpoints=family == "mamba" and self._chance(0.5),
        )

    def _setup(self, model):
        pick, flat = self.random.choice, model.family in ("dense", "mla")
        tp = pick([1, 1, 2, 2, 4 if model.pp == 1 and flat else 1])
        setup = replace(
            model,
            tp=tp,
            dcp=2 if flat and tp > (1 if model.family == "mla" else model.heads) and self._chance(0.3) else 1,
            pcp=2 if flat and tp == 1 and self._chance(0.15) else 1,
            policy=pick(["fcfs", "fcfs", "priority"]),
            layout=pick(LAYOUTS if flat else ["BLHNC", "BLNHC"]),
            prefix_caching=model.family == "mamba" or self._chance(0.5),
            batch_tokens=pick([48, 256]),
            batch_requests=pick([2, 8, 8]),
            async_scheduling=self._chance(0.5),
            inflight_loads=pick([None, None, 2]),
        )
        groups = plan(setup).scheduler_cache.kv_cache_groups
        longest = sum(-(-(LONGEST + 30) // group.block_size) + 1 for group in groups)
        return replace(setup, blocks=pick([1, 1, 2, 6]) * longest + 4)

    def _connector(self, shared):
        pick = self.random.choice
        settings = shared | {
            "layerwise": self._chance(0.4),
            "max_held_fraction": pick([0.1, 0.5, 1, 1, 1]),
            "hold_memory": pick([2**13, 2**21, 2**21, 2**21]),
            "timeout": pick([0.3, 3]),
            "lookup_timeout": pick([0.02, 1]),
            "hold_timeout": pick([0.05, 1]),
            "job_timeout": pick([0.1, 30]),
            "handover_timeout": 0.2,
            "audit_fraction": pick([0] * 6 + [0.5]),
            "save_decode": pick([None, None, True, False]),
            "window_interval": pick([None, None, 1, 64]),
        }
        if self._chance(0.15):
            second = simulated(**settings | {"namespace": "second", "layerwise": self._chance(0.4)})
            return multi(simulated(**settings), second, policy=pick(["fail", "recompute"]))
        role = pick(["kv_both"] * 6 + ["kv_producer", "kv_consumer"])
        return simulated(role, **settings, switch_failure_policy=self._chance(0.8))

    def _arrive(self, engine):
        pick, ended = (
            self.random.choice,
            [r for e in self.world.engines for r in e.results.values() if r.finish],
        )
        length = pick([self.random.randint(1, LONGEST), pick([32, 64, 128]) + pick([-1, 0, 1, 2]), LONGEST])
        tokens, params = prompt(length, pick([0, 0, 1])), None
        if ended and self._chance(0.3):
            last = pick(ended)
            tokens, params = list(last.request.all_token_ids), last.params
            tokens = (tokens + prompt(self.random.randint(0, 20), 2))[:LONGEST]
        elif self._chance(0.3):
            fork = self.random.randrange(length)
            tokens[fork:] = prompt(length - fork, self.random.randrange(3, 6))
        if self._chance(0.1):
            params = pick([{"skip_save": True}, {"skip_load": True}, {"max_offload_tokens": 40}])
        salt, new = "tenant" if self._chance(0.1) else None, pick([1, 1, 2, 5, 18, 18])
        sampling = {"skip_reading_prefix_cache": self._chance(0.05)}
        if self._chance(0.2):  # It may come among a step's accepted drafts, or with a further step in flight.
            (text := Text(tokens, salt or "")).marks(len(tokens) + new)
            sampling["stop_token_ids"] = [text.tokens[len(tokens) + self.random.randrange(new)]]
        for _ in range(pick([1, 1, 1, 1, 4])):
            result = engine.add(
                tokens, new, params=params, cache_salt=salt, sampling=sampling, priority=pick([0, 1])
            )
            self._note(
                f"{result.request.request_id} arrives: {len(tokens)}+{new} tokens, {params}, salt {salt}"
            )
        self._prompts.append(tokens)

    def _change_link(self, engine):
        self.world.pool.rate = self.random.choice(LINKS)
        self._note(f"the link carries {self.world.pool.rate} bytes a second")

    def _abort(self, engine):
        if running := [result for result in engine.results.values() if not result.finish]:
            loading = list(filter(_is_loading, running))
            request = (result := self.random.choice(running + 8 * loading)).request
            self._note(f"{request.request_id} is aborted while {request.status}")
            self._counts[f"aborts while {request.status}"] += 1
            engine.abort(result)

    def _reset(self, engine):
        kind = self.random.choice(
            ["cache"] * 4 + ["preempt"] * 4 + ["connector", "weights", "sleep", "reload"]
        )
        self._note(f"reset: {kind}")
        emptied = False
        with suppress(RuntimeError):  # vLLM refuses while any block is in use.
            emptied = engine.scheduler.reset_prefix_cache(kind != "cache", kind in ("connector", "weights"))
        if emptied and kind == "reload" and not engine.in_flight:
            engine.reload_weights(self.random.choice([0, 1, 2]))
            self._counts["weight updates and wakes"] += 1
        if emptied and kind in ("weights", "sleep") and not engine.in_flight:
            if kind == "weights" or self._chance(0.5):
                weights = self.random.choice([0, 1, 2])
                for rank in engine.ranks:
                    rank.load_weights(weights)
            if kind == "sleep" or self._chance(0.5):
                engine.handshake()
            self._counts["weight updates and wakes"] += 1

    def _some_keys(self):
        keys = self.world.pool.keys
        return self.random.sample(keys, min(len(keys), self.random.choice([1, 3, 20])))

    def _evict(self, engine):
        self._note("objects are evicted")
        self.world.pool.evict(self._some_keys())

    def _damage(self, engine):
        self._note("objects are damaged")
        for key in self._some_keys():
            self.world.pool.damage(key)

    def _restart(self, engine):
        self._note("the store restarts")
        self._counts["fault: restart"] += 1
        self.world.pool.restart(self.random.choice([0, 10 * TICK]))
