import json
import re
import subprocess
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.config import Settings, load_settings, parse_size
from kvpool.errors import ConfigError
from kvpool.utils.log import RateLimitedLogger
from tests.ops.commands import kvpool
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
        ("backend: redis", r"did you mean valkey\? The choices are .*valkey"),
        ("local: {tiers: [Redis]}", "did you mean valkey"),
        ("redis: {url: 'redis://h'}", "did you mean valkey"),
        ("backend: cpu", "did you mean local"),
        ("backend: redis://:secret@h", "^(?!.*secret).*URL goes in its section"),
        ("local: {memory: 64}", r"local.memory: 64 is a number of bytes; did you mean 64GiB\?"),
        ("disk: {capacity: 500}", "disk.capacity: .*did you mean 500GiB"),
        ("staging_memory: 8192", "did you mean 8192MiB or 8192GiB"),
        ("disk: {path: \u201c/srv/kv\u201d}", "disk.path is in curly quotes"),
        ("namespace: ${KVPOOL_TEST_UNSET}", "namespace: the variable KVPOOL_TEST_UNSET is not set"),
        ("disk: {path: $KVPOOL_TEST_UNSET/kv}", "disk.path: the variable KVPOOL_TEST_UNSET is not set"),
        ("valkey:\n password: ${KVPOOL_TEST_UNSET}", "valkey.password: the variable KVPOOL_TEST_UNSET"),
        ("namespace: ${env:HOME}", r"write a variable as \$\{NAME\}"),
        ("disk: {path: ${HOME}/kv}", "put quotes around"),
        ("chunk_size: 256\nlocal_cpu: true", "local_cpu is LMCache's. `kvpool migrate .*kvpool.yaml`"),
        ("load:\u00a0on\nthreads: 1", "no-break spaces"),
        ("<<: 1", "does not name a mapping"),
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


@pytest.fixture
def warnings(caplog, monkeypatch):
    """Returns the warnings that loading a file gives, even those that this process has given before."""
    monkeypatch.setattr(RateLimitedLogger, "warning_once", RateLimitedLogger.warning)

    def warnings(path):
        caplog.clear()
        load_settings(path)
        return caplog.messages

    return warnings


def test_variables_are_replaced_once_in_the_file_and_inline(write, monkeypatch):
    for name, text in {
        "ROOT": "/srv",
        "SIZE": "2GiB",
        "TIER": "disk",
        "TAG": "a: [${SIZE}] #",
        "NONE": "",
    }.items():
        monkeypatch.setenv(name, text)
    file = write(
        "namespace: ${TAG}\nweights_id: $${SIZE}-${NONE:-v1}-$5\nthreads: ${NONE:-}\n"
        "local:\n  tiers: ['${TIER}']\n  socket: ${ROOT}/${TIER}.sock\ndisk:\n  path: $ROOT/kv\n"
    )
    monkeypatch.setenv("FILE", str(file))
    found = load_settings(inline={"config": "${FILE}", "hold_memory": "${SIZE}"}).shown()
    assert (found["namespace"], found["weights_id"]) == ("a: [${SIZE}] #", "${SIZE}-v1-$5")
    assert (found["hold_memory"], found["threads"], found["disk"]["path"]) == (2**31, 2, "/srv/kv")
    assert (found["local"]["tiers"], found["local"]["socket"]) == (["disk"], "/srv/disk.sock")
    with pytest.raises(ConfigError, match="the variable NONE is empty"):
        load_settings(inline={"disk": {"path": "${NONE}/kv"}})


def passwords(written):
    """The password in effect when it is written in its own key, and in the URL."""
    given = {"password": written, "url": f"valkey://${{WHO:-pool}}:{written}@h:${{WHERE:-1}}"}
    section = load_settings(inline={"valkey": given}).section("valkey")
    url = urlsplit(section.url)
    assert (url.username, url.hostname, url.port) == ("pool", "h", 1)
    return section.password.get_secret_value(), unquote(url.password)


def test_a_password_from_a_variable_may_have_any_character(monkeypatch):
    monkeypatch.setenv("SECRET", secret := "a/b@c:d#e?%41 ${HOME}")
    assert passwords("${SECRET}") == (secret, secret)


@pytest.mark.parametrize(
    "password", ["pa$$word", "$HOME", "a${HOME}b", "a${", "$${x}", "$", "${HOME}${HOME}"]
)
def test_a_password_with_a_dollar_stays_as_written(password):
    assert passwords(password) == (password, password)


def test_a_directory_that_was_made_with_a_dollar_in_its_name_is_still_used(write, warnings, tmp_path):
    (directory := tmp_path / "$HOME" / "kv").mkdir(parents=True)
    file = write(f"backend: disk\ndisk: {{path: {directory}}}")
    assert load_settings(file).section("disk").path == str(directory)
    assert "taken as written" in warnings(file)[0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("disk: {path: /kv}", ["`disk` section is not used.* set `local: {tiers: .disk.}`"]),
        ("local: {tiers: disk}\nvalkey: {url: 'redis://h'}", ["`valkey` section.*tiers: .disk, valkey."]),
        (
            "backend: valkey\nlocal: {memory: 8GiB}",
            ["`local` section.*`backend: local` and .*tiers: .valkey."],
        ),
        ("backend: valkey\ndisk: {path: /kv}", ["the backend is valkey.*tiers: .disk, valkey."]),
        ("local: {memory: 8192}", ["local.memory: 8192 is a number of bytes; did you mean 8192MiB"]),
        ("hold_memory: 4", ["hold_memory: .*did you mean 4GiB"]),
        ("lookup_timeout: 500", ["did you mean 500ms"]),
        ("namespace: \u201cblue\u201d", ["curly quotes around namespace"]),
        (
            "backend: valkey\nvalkey: {password: $PATH}",
            ["^(?!.*PATH)A . in valkey.password is taken as written"],
        ),
        ("local: {tiers: [disk], memory: 8KiB}\ndisk: {path: /kv}\nvalkey:\nlookup_timeout: 500s", []),
        ("backend: disk\nlocal: {socket: /s}\nhold_memory: 0", []),
    ],
)
def test_likely_mistakes_get_a_warning(content, expected, write, warnings):
    said = warnings(write(content))
    assert len(said) == len(expected) and all(map(re.search, expected, said)), said


def test_a_variable_that_is_named_after_a_setting_gets_a_warning_unless_it_is_used(
    write, warnings, monkeypatch
):
    monkeypatch.setenv("KVPOOL_LOCAL_MEMORY", "3GiB")
    assert "give local.memory the value ${KVPOOL_LOCAL_MEMORY}" in warnings(write(""))[0]
    assert warnings(write("local:\n  memory: ${KVPOOL_LOCAL_MEMORY}")) == []


@pytest.mark.slow
def test_the_doctor_reports_a_section_that_is_not_used(write, warnings, tmp_path):
    file = write(
        f"backend: disk\ntimeout: 30\ndisk: {{path: {tmp_path}/kv}}\nvalkey: {{url: 'redis://h.invalid'}}"
    )
    assert "`valkey` section is not used" in " ".join(kvpool("doctor", "-c", file).out.split())


def test_aliases_and_merges_work(write):
    a, b = "a" * 24, "b" * 24
    text = (
        f"local:\n namespaces:\n  {a}: &rule {{quota: 1GiB, pinned: on}}\n  {b}: {{<<: *rule, quota: 2GiB}}"
    )
    rules = load_settings(write(text)).section("local").namespaces
    assert [(rule.quota, rule.pinned) for rule in rules.values()] == [(2**30, True), (2**31, True)]


def nested_aliases(item="[{}]", first="[x]"):
    """A few hundred bytes that stand for a billion values."""
    levels = (f"&a{n + 1} " + item.format(",".join([f"*a{n}"] * 10)) for n in range(9))
    return f"[&a0 {first},{','.join(levels)}]"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (f"{key}: {nested_aliases()}", "aliases")
            for key in ("timeout", "hold_memory", "backend", "load_async")
        ),
        (f"local: {{numa: {nested_aliases()}}}", "aliases"),
        ("local: " + nested_aliases("{{<<: [{}]}}", "{a: b}"), "aliases"),
        (f"? {nested_aliases()}\n: 1", "a key must be a name"),
        (f"a: &a {'x' * 16000}\nb: [{'*a,' * 1000}]", "aliases"),
        ("local: &a {tiers: *a}", "not valid YAML"),
        (f"timeout: 1{' ' * 20_000}x", "more than 16,384 characters in timeout"),
        (f"timeout: {'1 ' * 8000}x", "is not a time"),
        (f"hold_memory: {'1' * 16000}", "is not a size"),
        (f"tiers: [{'a,' * 21_000}]", "more than 20,000 values"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_huge_values_are_refused_in_one_short_line(content, message, write):
    with pytest.raises(ConfigError, match=message) as error:
        load_settings(write(content))
    assert len(str(error.value)) < 300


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
