import copy

import pytest
import torch

from kvpool.connector.fingerprint import fingerprint


@pytest.fixture
def model():
    model = torch.nn.Linear(1001, 300, dtype=torch.bfloat16)
    model.transposed = torch.nn.Parameter(torch.randn(200, 100).T)
    model.scalar = torch.nn.Parameter(torch.tensor(1.0))
    return model.requires_grad_(False)


def test_equal_weights_have_one_fingerprint(model):
    assert fingerprint(model) == fingerprint(copy.deepcopy(model)) is not None


@pytest.mark.parametrize(
    ("name", "index"),
    [("weight", (150, 7)), ("weight", (-1, -1)), ("bias", 3), ("transposed", (5, 9)), ("scalar", ())],
)
def test_one_changed_value_changes_it(model, name, index):
    before = fingerprint(model)
    getattr(model, name)[index] += 1
    assert fingerprint(model) != before


def test_rows_that_changed_places_change_it(model):
    before = fingerprint(model)
    model.weight[[10, 200]] = model.weight[[200, 10]]
    assert fingerprint(model) != before


def test_changed_signs_do_not_cancel():
    model = torch.nn.Linear(128, 256, bias=False)
    before = fingerprint(model)
    model.weight.data.neg_()
    assert fingerprint(model) != before
