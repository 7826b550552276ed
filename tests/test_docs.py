"""The manual against the code. `python -m tests.test_docs` rewrites the tables of the settings page."""

import json
import re
from pathlib import Path

import pytest

from kvpool.config import Settings, SettingsSection, format_size
from kvpool.utils import plugins

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/settings.md"
TABLES = "## All settings\n"
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*/*.md")])


def default_of(field):
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, "", (), {}):
        return ""
    if isinstance(field.default, int) and field.default >= 2**20:
        return f"`{format_size(field.default).replace(' ', '')}`"
    if isinstance(field.default, float):
        return f"`{field.default:g}`"
    return f"`{json.dumps(field.default) if isinstance(field.default, bool) else field.default}`"


def table(title, model):
    rows, nested = [], []
    for name, field in model.model_fields.items():
        if isinstance(field.default, SettingsSection):
            nested.append(table(f"`{name}`", type(field.default)))
        else:
            assert field.description, f"{name} has no description"
            rows.append(f"| `{name}` | {default_of(field)} | {field.description} |\n")
    return "".join([f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n", *rows, *nested])


def settings_page():
    stores = (
        table(f"`{name}`", plugins.load("stores", name).Settings)
        for name in ("local", "disk", "mooncake", "valkey", "s3", "yuanrong")
    )
    return PAGE.read_text().partition(TABLES)[0] + TABLES + table("Top level", Settings) + "".join(stores)


def test_the_settings_page_has_every_setting_as_the_code_defines_it():
    assert PAGE.read_text() == settings_page(), "run: python -m tests.test_docs"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
    named = re.findall(r"`((?:benchmarks|backends|configs|csrc|kvpool|scripts|tests)/[\w./-]+)", text)
    assert [str(path) for path in [*links, *(ROOT / name for name in named)] if not path.exists()] == []


if __name__ == "__main__":
    PAGE.write_text(settings_page())
