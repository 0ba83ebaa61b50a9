"""A constant that is a view makes the shim index the tracer's frames, which must not show."""

import warnings

import pytest
import torch

import torchshim as ts

pytestmark = pytest.mark.isolated


def test_values_stay_known_and_frames_stay_balanced():
    first, second = torch.arange(4.0).view(2, 2).unbind()
    with ts.TracingSession() as session:
        state, x = session.state, session.input(torch.ones(2))
        early, edited, dropped = x * 2, x * 3, x * 4
        edited.add_(first)
        state.enter_frame()
        inner = x + second
        with pytest.raises(ts.TraceError, match="leave the frame"):
            state.get_output(early, 0)
        state.leave_frame()
        with pytest.raises(ts.TraceError, match="no enter_frame"):
            state.leave_frame()
        state.del_value(dropped)
        assert [state.has_value(each) for each in (early, inner, dropped)] == [True, False, False]
        session.output((x, early, edited))
    results = session.module(torch.tensor([1.0, 2]))
    assert [each.tolist() for each in results] == [[1, 2], [2, 4], [3, 7]]


@pytest.mark.parametrize("in_frame", [False, True])
def test_an_unrecorded_view_of_a_computed_tensor_is_found_among_many_views(in_frame):
    warnings.simplefilter("ignore")
    rows = torch.ones(50, 2).unbind()
    with ts.TracingSession() as session:
        x = session.input(torch.ones(2))
        if in_frame:
            session.state.enter_frame()
        y = x * 2
        total = sum(x * row.t() for row in rows)
        assert session.findings == []
        with session.paused():
            view = y.detach()
        total + view
        assert len(session.findings) == 1
