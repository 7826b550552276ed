import pytest


@pytest.fixture
def world():
    """A simulated world with no faults but those that the test makes. Its engines must end clean."""
    from tests.simulation.world import World, silence

    with silence(), World() as world:
        yield world
        for engine in world.engines:
            engine.run()
            world.audit.assert_clean(engine)
