import json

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


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The directory of a model that is enough for vLLM's configuration."""
    from vllm.platforms import current_platform

    from tests.connector.configs import CONFIG, write_weights

    # The CPU platform would insist on Triton, and no kernel runs here.
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
    (path := tmp_path / "model").mkdir()
    (path / "config.json").write_text(json.dumps(CONFIG))
    write_weights(path, 1)
    return path
