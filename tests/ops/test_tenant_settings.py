"""The settings of tenants and retention, as people write them."""

import pytest

from kvpool.config import load_settings
from kvpool.errors import ConfigError


def load(directory, text):
    (path := directory / "kvpool.yaml").write_text(text)
    return load_settings(path)


def test_salts_that_are_spelled_alike_are_different_tenants(tmp_path):
    salts = ["acme", "Acme", "team-a", "team_a", "null", "007", "tenants"]
    rules = "".join(f"    {salt}: {size}MiB\n" for size, salt in enumerate(salts, 1))
    tenants = load(tmp_path, f"local:\n  tenants:\n{rules}").section("local").tenants
    assert {salt: rule.quota for salt, rule in tenants.items()} == {
        salt: size * 2**20 for size, salt in enumerate(salts, 1)
    }


@pytest.mark.parametrize(
    ("local", "cause"),
    [
        ("tenants: {a: 1GiB, s3cret: {quota: 1XB}}", "local.tenants.<entry 2>.quota: '1XB' is not a size"),
        ("tenants: {s3cret: }", "<entry 1>: it must be a mapping"),
        ("tenants: {s3cret: 1GiB, s3cret: 2GiB}", "line 1 .* a salt is set twice"),
        ("tenants: {s3cret: {quota: 1GiB, Quota: 2GiB}}", "Quota is set twice"),
        ("tenants: [{name: s3cret, quota: 1GiB}]", "a quota for each cache_salt"),
        ("max_age: 30d", "max_age .* write it at the top level"),
    ],
)
def test_a_mistake_gets_its_cause_and_shows_no_salt(tmp_path, local, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        load(tmp_path, f"local: {{{local}}}")
    assert "s3cret" not in str(refusal.value) and str(refusal.value).count("Bad kvpool") <= 1
