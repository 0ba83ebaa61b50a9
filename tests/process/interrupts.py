"""Ctrl-C at each line of torchshim in turn."""

import collections
import os
import sys
from unittest import mock

import torchshim

PACKAGE = os.path.dirname(torchshim.__file__)


def _run_watched(action, on_line, files=PACKAGE):
    def watch(frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(files):
            return None
        if event in ("call", "line"):
            on_line((code.co_filename, frame.f_lineno, event))
        return watch

    sys.settrace(watch)
    try:
        action()
    finally:
        sys.settrace(None)


def interruptions(action, *, every_visit=False):
    """Yields functions that run their argument with a KeyboardInterrupt at one place.

    The places are the first and last visit to each line that `action` reaches, or every visit.
    """
    visits = collections.Counter()
    _run_watched(action, lambda place: visits.update([place]))
    assert len(visits) > 20
    for place, count in visits.items():
        for visit in range(1, count + 1) if every_visit else {1, count}:
            yield _Interruption(place, visit)


class _Interruption:
    def __init__(self, place, visit):
        self.place, self.visit = place, visit
        self.struck = False

    def __call__(self, action):
        visits = 0

        def on_line(place):
            nonlocal visits
            visits += place == self.place
            if visits == self.visit:
                self.struck = True
                raise KeyboardInterrupt

        def on_unraisable(report):
            # Python itself drops whatever a finalizer or a discarded generator raises.
            self.struck = report.exc_type is not KeyboardInterrupt

        with mock.patch.object(sys, "unraisablehook", on_unraisable):
            _run_watched(action, on_line, files=self.place[0])

    def must_escape(self, action):
        """Runs an action that does not catch it, so it must come out."""
        try:
            self(action)
        except KeyboardInterrupt:
            return
        assert not self.struck, f"{self} was swallowed"

    def __repr__(self):
        return f"Ctrl-C at visit {self.visit} of {self.place}"
