"""The commands of the README and of getting started, on real engines."""

import pytest

from tests.support.guide import Reader, assert_shows, blocks
from tests.support.harness import checkpoint, reference

README = "../README.md"
REPLACE = {
    "seq -s ' ' 300": "seq -s ' ' -f w%g 4 303",  # The tiny models know only the words w4, w5 and so on.
    "~/": "./",
    "2GiB": "64MiB",
}


def commands_in(page, heading):
    lines = (line for kind, text, _ in blocks(page, heading) if "sh" in kind for line in text.splitlines())
    return {line.partition(" #")[0].strip() for line in lines}


def test_the_readmes_cluster_is_the_one_that_the_cluster_tests_set_up():
    own = commands_in(README, "Share between two machines")
    assert own and own <= commands_in("guides/clusters.md", "Set it up")


@pytest.mark.engine
@pytest.mark.usefixtures("runtime_dir")
def test_a_hit_after_a_restart_then_an_erasure_and_the_first_settings(tmp_path):
    (_, serve, _), *_, (_, request, _) = blocks(README, "See a hit")
    request = request.splitlines()[-1]
    with Reader(README, tmp_path, REPLACE, MODEL=checkpoint("llama")) as reader:
        reader.follow("See a hit")
        reader.follow("Erase a tenant")

        log = reader.run(serve)
        assert_shows(blocks("start/getting-started.md", "Start an engine")[-1][1], log)
        assert_shows('"cached_tokens":0', reader.run(request.replace("request.json", "acme.json")))
        assert_shows('"cached_tokens":256', reader.run(request))

        reader.page = "start/getting-started.md"
        reader.follow("See what the pool does")
        reader.follow("Add settings")
    expected = " ".join(f"w{token}" for token in reference(checkpoint("llama"), list(range(4, 304))))
    assert reader.answers == [expected] * 5
