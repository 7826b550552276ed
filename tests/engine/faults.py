"""Faults that strike between a lookup and its load, when the hit has been seen and not yet fetched."""

from tests.support.harness import wait_until


def _pool(scheduler):
    connectors = getattr(scheduler.connector, "_connectors", [scheduler.connector])
    return next(each for each in connectors if type(each).__name__ == "KVPoolConnector").scheduler


def _lookup(scheduler):
    (state,) = _pool(scheduler).requests.values()
    return state.admission.lookup


def _stop_the_clock(scheduler):
    from kvpool.connector.scheduler import load

    load.STALE_SECONDS = float("inf")  # Or on a busy machine a second lookup could see the fault.


def generate_with(fault, engine, prompt):
    """Calls `fault(engine)` once the prompt has been looked up, then generates. A load must have failed."""
    failures = engine.metric("vllm:kvpool_failures", kind="load")
    engine.in_scheduler(_stop_the_clock)
    engine.enqueue([prompt])
    wait_until(
        lambda: engine.in_scheduler(lambda scheduler: _lookup(scheduler).answer is not None), "the lookup"
    )
    fault(engine)
    (output,) = engine.finish()
    # A request whose load has failed may try one shorter hit.
    assert engine.metric("vllm:kvpool_failures", kind="load") - failures in (1, 2)
    return output


def evict_one_object(engine):
    """The last of the hit, so that all before it arrive."""

    def evict(scheduler):
        pool = _pool(scheduler)
        *_, need = pool.loads.layout.requirements.values()
        key = _lookup(scheduler).all_chunk_keys[-1] + need.suffixes[-1]
        assert any(pool.store.exists([key]))
        pool.store.remove([key])

    engine.in_scheduler(evict)
