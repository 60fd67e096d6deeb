import pytest

from tunemill.benchmark.check import check
from tunemill.runtime.tensors import to_torch


@pytest.fixture
def export_function(export_code):
    """Exports a model that computes an expression of `x`, given the source of an example `x`."""
    return lambda example, expression: export_code(f"""
        import itertools
        import torch.nn.functional as F

        class Net(nn.Module):
            def forward(self, x):
                return {expression}

            def get_example_inputs(self):
                return ({example},)
    """)


@pytest.fixture(scope="session")
def verdict():
    """What the accuracy gate says of a function of torch tensors."""

    def of(exported, function, **options):
        def run(inputs):
            outputs = function(*map(to_torch, inputs))
            return outputs if isinstance(outputs, tuple | list) else [outputs]

        return check(run, exported, **options)

    return of
