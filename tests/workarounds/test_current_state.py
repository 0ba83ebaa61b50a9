import pytest
import torch

import torchshim as ts

pytestmark = pytest.mark.isolated


def test_a_module_with_a_custom_operator_can_be_called_in_a_trace():
    @torch.library.custom_op("current_state::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    inner = ts.trace(lambda x: twice(x), torch.ones(2))
    outer = ts.trace(lambda x: twice(inner(x)) + 1, torch.ones(2))
    assert outer(torch.arange(3.0)).tolist() == [1, 5, 9]
