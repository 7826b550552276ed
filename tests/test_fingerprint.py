import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvpool.namespace.fingerprint import fingerprint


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("column", range(4))
def test_the_changed_signs_of_one_column_do_not_cancel(dtype, column):
    model = torch.nn.Linear(1024, 4096, bias=False, dtype=dtype)
    before = fingerprint(model)
    model.weight.data[:, column].neg_()
    assert fingerprint(model) != before


def test_one_changed_value_of_a_large_parameter_with_gaps_changes_it():
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.randn(3, 1000, 1000)[:, :, :700], requires_grad=False)
    before = fingerprint(model)
    model.weight[2, 999, 699] += 1
    assert None is not before != fingerprint(model)


class Allocations(TorchDispatchMode):
    """Notes the largest tensor that any operator makes in new memory."""

    largest = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, result.nbytes)
            assert result.dtype == arguments[0].dtype, "A sum in another type would convert its input first."
        return result


@pytest.mark.parametrize(
    "weight",
    [torch.zeros(4096, 4096), torch.zeros(4096, 4096).T, torch.zeros(4096, 4096)[:, :4000]],
    ids=["plain", "transposed", "with gaps"],
)
def test_it_needs_little_memory_however_large_the_weights(weight):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(weight, requires_grad=False)
    with Allocations() as allocations:
        assert fingerprint(model)
    assert 0 < allocations.largest <= 2**20


def test_weights_that_are_not_there_have_none():
    assert fingerprint(torch.nn.Linear(4, 4, device="meta")) is None
