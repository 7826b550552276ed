"""The table in docs/reference/compatibility.md, made from what the tests of one run have shown."""

from pathlib import Path
from xml.etree import ElementTree

from tests.compat.releases import SUPPORTED

PAGE = Path(__file__).parents[2] / "docs/reference/compatibility.md"
START, END = "<!-- results -->\n", "<!-- end -->\n"
DEVICES = ("CPU", "CUDA", "Ascend")
COLUMNS = {
    "llama": "Dense",
    "window": "Sliding window",
    "mla": "MLA",
    "mamba": "Mamba hybrid",
    "non-causal": "Not causal",
    "tp2": "TP 2",
    "eagle": "EAGLE",
    "encoder": "Encoder cache",
}


def cells(report):
    """Returns the outcomes in a JUnit report, by release, device and column. See the fixture `shows`."""
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        if not any(child.tag in ("failure", "error", "skipped") for child in case):
            for each in case.iterfind("properties/property[@name='shows']"):
                *cell, outcome = each.get("value").split(",")
                found[tuple(cell)] = outcome
    return found


def render(outcomes):
    rows = [["vLLM", "Device", *COLUMNS.values()], ["---"] * (len(COLUMNS) + 2)]
    for device in DEVICES:
        for release in SUPPORTED:
            row = [outcomes.get((release, device, column), "untested") for column in COLUMNS]
            rows.append([release, device, *row])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def write(outcomes):
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(f"{before}{START}\n{render(outcomes)}\n{END}{rest.partition(END)[2]}")
