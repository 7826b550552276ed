import json
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.config import Settings, load_settings, parse_size
from kvpool.errors import ConfigError
from tests.support.node_server import KVPOOL

CLEAN = """\
backend: disk
chunk_tokens: 128
layerwise: false
disk:
  path: /srv/kv
  capacity: 2GiB
"""


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "kvpool.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "size", ["1GB", "1gb", "1 GB", "1GiB", "1Gi", "1G", "1024MB", "1073741824", "1073741824B", 2**30, 2.0**30]
)
def test_every_spelling_of_a_size_is_binary(size):
    assert parse_size(size) == 2**30


def test_sizes_take_decimals_and_large_units():
    assert (parse_size("1.5GB"), parse_size("1TB")) == (3 * 2**29, 2**40)


@pytest.mark.parametrize("size", [-5, "-5", "50%", "", True, "true", "1.5", "1,5GB", "1e99", "GB", [1]])
def test_a_bad_size_names_its_key(size):
    with pytest.raises(ConfigError, match=r"local\.memory: .* is not a size"):
        Settings.of({"local": {"memory": size}})


@pytest.mark.parametrize(
    ("text", "seconds"), [("2", 2), (0.5, 0.5), ("500ms", 0.5), ("2 s", 2), ("1min", 60)]
)
def test_times_take_units(text, seconds):
    assert Settings.of({"timeout": text}).timeout == seconds


@pytest.mark.parametrize("off", [False, "false", "False", "FALSE", 0, "0", "no", "off", "Off"])
def test_every_spelling_of_off_is_off(off, write):
    assert load_settings(inline={"load": off}).load is False
    assert load_settings(write(f"load: {off}")).load is False


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("backend: disk", "Backend: DISK").replace("capacity", "CAPACITY"),
        CLEAN.replace("chunk_tokens: 128", 'chunk-tokens: "128"').replace("false", "off"),
        "---\n# settings\n" + CLEAN.replace("\n", "  \n") + "namespace:\nvalkey:\n",
        json.dumps(yaml.safe_load(CLEAN)),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        f"---\n{CLEAN}---\n",
    ],
    ids=["bom", "utf-16", "crlf", "case", "quoted", "padded", "json", "tabbed json", "fenced"],
)
def test_files_as_people_save_them_read_like_clean_ones(content, write):
    expected = load_settings(write(CLEAN)).shown()
    assert (expected["chunk_tokens"], expected["disk"]["capacity"]) == (128, 2**31)
    assert load_settings(write(content)).shown() == expected


@pytest.mark.parametrize("tag", ["off", "010", "1.10", "2026-01-02", "1e3", "1:30"])
def test_a_tag_stays_the_text_that_was_written(tag, write):
    assert load_settings(write(f"namespace: {tag}")).namespace == tag


def test_inline_keys_override_the_file_key_by_key(write):
    found = load_settings(
        inline={"config": str(write(CLEAN)), "chunk_tokens": 32, "disk": {"capacity": "1G"}}
    )
    disk = found.section("disk")
    assert (found.chunk_tokens, str(disk.path), disk.capacity) == (32, "/srv/kv", 2**30)


def test_the_variable_names_the_file_unless_the_extra_config_does(write, monkeypatch, tmp_path):
    monkeypatch.setenv("KVPOOL_CONFIG", str(write(CLEAN)))
    (other := tmp_path / "other.yaml").write_text("chunk_tokens: 16")
    assert (load_settings().chunk_tokens, load_settings(inline={"config": other}).chunk_tokens) == (128, 16)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("chunk_token: 1", "chunk_token is not a setting; did you mean chunk_tokens"),
        ("local: {memroy: 1G}", "local: memroy is not a setting; did you mean memory"),
        ("valkey: {ulr: x}", "valkey: ulr is not a setting; did you mean url"),
        ("backend: moncake", "backend: 'moncake' is not installed; did you mean mooncake"),
        ("chunk_tokens: 0", "chunk_tokens: .*greater than or equal to 1"),
        ("layerwise: maybe", "layerwise: it must be true or false"),
        ("memory: 4GiB", "memory is not a setting; .*`local: {memory: ...}`"),
        ("disk.path: /srv/kv", "disk.path is not a setting; .*`disk: {path: ...}`"),
        ("backend: redis", "choices are .*valkey"),
        ("load: on\n---\nload: off", "both sides of a `---` line"),
        ("byte_format: raw", "byte_format: .*'canonical'"),
        ("local: 4GiB", "local: it must be a mapping"),
        ("load: on\nLoad: off", "line 2 .* Load is set twice"),
        ("local:\n\tmemory: 1G", "line 2 is not valid YAML"),
        ("- backend", "must hold `key: value` lines"),
        (b"namespace: \xff\xfe\xfd", "not YAML in UTF-8"),
        ("#" * 2**20 + "\n", "larger than the limit"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_settings_name_the_cause(content, message, write):
    with pytest.raises(ConfigError, match=message):
        load_settings(write(content))


def test_the_settings_of_a_tier_are_in_effect_unless_another_backend_is():
    tiered = {"local": {"tiers": ["disk"]}}
    assert Settings.of(tiered).shown()["disk"]["capacity"] == 100 * 2**30
    assert "disk" not in Settings.of(tiered | {"backend": "valkey"}).shown()


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_settings(tmp_path / "absent.yaml")


def test_the_command_shows_bytes_and_hides_passwords(write):
    path = write("backend: valkey\nhold_memory: 2GiB\nvalkey: {url: 'valkey://:hunter2@127.0.0.1:1'}")
    shown = subprocess.run(
        [*KVPOOL, "config", "-c", path, "--json"], capture_output=True, text=True, check=True
    )
    assert json.loads(shown.stdout)["hold_memory"] == 2**31
    assert "127.0.0.1:1" in shown.stdout
    assert "hunter2" not in shown.stdout + shown.stderr


def test_the_command_gives_one_line_for_a_bad_file_and_does_not_quote_it(write):
    path = write("valkey: {url: 'valkey://:hunter2@127.0.0.1:1}")
    shown = subprocess.run([*KVPOOL, "config", "-c", path], capture_output=True, text=True)
    assert (shown.returncode, len(shown.stderr.splitlines())) == (2, 1)
    assert "hunter2" not in shown.stderr


KEYS = st.sampled_from(
    [
        *Settings.model_fields,
        "local",
        "disk",
        "valkey",
        "mooncake",
        "memory",
        "tiers",
        "url",
        "path",
        "namespaces",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just("1GB"),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(KEYS | st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_inline_value_is_taken_or_refused_with_a_config_error(inline):
    try:
        json.dumps(load_settings(inline=inline).shown())
    except ConfigError as error:
        assert str(error)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.lists(st.sampled_from([*"{}[]:,-?&*!|>'\"#\n \t%\x00", "a", "local", "&a ", "*a", "<<", "---"]))
    | st.binary()
)
def test_any_file_is_taken_or_refused_with_a_config_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_bytes(content if isinstance(content, bytes) else "".join(content).encode())
    try:
        json.dumps(load_settings(path).shown())
    except ConfigError as error:
        assert str(error)
