"""The manual against the code. `python -m tests.test_docs` rewrites the tables of settings and commands."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import typer

from kvpool.cli import make_app
from kvpool.config import Settings, SettingsSection, format_size
from kvpool.utils import plugins

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*/*.md")])
INDEX = ROOT / "docs/README.md"
"""It says where the pages of earlier releases have gone."""
SHARED_BY = 3
"""An option that so many commands have is described once, above them all."""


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


def settings_table(model, path=()):
    rows, nested = [], []
    for name, field in model.model_fields.items():
        if isinstance(field.default, SettingsSection):
            nested.append(settings_table(type(field.default), (*path, name)))
        else:
            assert field.description, f"{name} has no description"
            rows.append(f"| `{name}` | {default_of(field)} | {field.description} |\n")
    title = f"`{'.'.join(path)}`" if path else "Top level"
    return "".join([f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n", *rows, *nested])


def settings_tables():
    stores = (
        settings_table(plugins.load("stores", name).Settings, (name,))
        for name in ("local", "disk", "mooncake", "valkey", "s3", "yuanrong")
    )
    return settings_table(Settings) + "".join(stores)


def spelling(parameter):
    """Returns an argument or an option as a user writes it."""
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper() + "..." * (parameter.nargs == -1)
    value = parameter.metavar or parameter.name.upper()
    return ", ".join(parameter.opts) + f" {value}" * (not parameter.is_flag)


def option_row(parameter):
    assert parameter.help, f"{parameter.name} has no help"
    has_default = parameter.default and not parameter.required
    default = f" Default: `{parameter.default}`." if has_default else ""
    return f"| `{spelling(parameter)}` | {parameter.help}{default} |\n"


def options_table(rows):
    return "\n| Option | Meaning |\n|---|---|\n" + "".join(rows) if rows else ""


def command_tables():
    commands = typer.main.get_command(make_app()).commands
    uses = Counter(option_row(parameter) for command in commands.values() for parameter in command.params)
    shared = [row for row, count in uses.items() if count >= SHARED_BY and row.startswith("| `-")]
    text = f"\n### Shared options\n{options_table(shared)}"
    for name, command in commands.items():
        own = [option_row(each) for each in command.params if option_row(each) not in shared]
        also = [f"`{each.opts[0]}`" for each in command.params if option_row(each) in shared]
        takes = f" It takes these [shared options](#shared-options): {', '.join(also)}." if also else ""
        text += f"\n### `kvpool {name}`\n\n{' '.join(command.help.split())}{takes}\n{options_table(own)}"
    return text


GENERATED = {
    "settings": ("## All settings\n", settings_tables),
    "cli": ("## All commands\n", command_tables),
}


def generate(name):
    """Returns a reference page's path, and its text with all that follows its last main heading made anew."""
    page, (heading, tables) = ROOT / f"docs/reference/{name}.md", GENERATED[name]
    return page, page.read_text().partition(heading)[0] + heading + tables()


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.S | re.M)


def anchors_of(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}".rstrip("#"))
    return broken


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_as_the_code_defines_it(name):
    page, text = generate(name)
    assert page.read_text() == text, "run: python -m tests.test_docs"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("page", [*PAGES, INDEX], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_files_exist(page):
    named = re.findall(
        r"`((?:benchmarks|backends|configs|csrc|kvpool|scripts|tests)/[\w./-]+)", page.read_text()
    )
    assert broken_links(page) + [name for name in named if not (ROOT / name).exists()] == []


def test_a_link_to_a_missing_page_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("## `kvpool serve`, and vLLM's flags\n```sh\n# a comment\n```\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n[a](#top) [b](other.md#kvpool-serve-and-vllms-flags) [c](other.md)\n"
        "[d](#bottom) [e](other.md#a-comment) [f](gone.md)\n"
    )
    assert broken_links(page) == ["#bottom", "other.md#a-comment", "gone.md"]


def test_the_pages_that_the_code_names_exist():
    sources = [
        file
        for directory in ("backends", "benchmarks", "configs", "csrc", "kvpool", "scripts")
        for file in (ROOT / directory).rglob("*")
        if file.suffix in ("", ".py", ".h", ".cpp", ".yaml", ".json", ".service") and file.is_file()
    ]
    named = {name for file in sources for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and [name for name in named if ROOT / name not in PAGES] == []


if __name__ == "__main__":
    for page, text in map(generate, GENERATED):
        page.write_text(text)
