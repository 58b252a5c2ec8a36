"""Counts how often each line of the package runs, which is the same on any machine."""

import sys
from collections import Counter

import fxsplit_backend

_ROOT = fxsplit_backend.__path__[0]


class TooManyVisits(BaseException):
    """No `except Exception` turns it into a refusal."""


class Visits:
    """Counts in this thread, inside each `with`. Past `most` in all, it stops the code."""

    def __init__(self, most=10**8):
        self.total, self._most, self._lines = 0, most, Counter()

    def __enter__(self):
        self._before = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_):
        sys.settrace(self._before)

    def _on_call(self, frame, event, arg):
        return self._on_line if frame.f_code.co_filename.startswith(_ROOT) else None

    def _on_line(self, frame, event, arg):
        self._lines[frame.f_code.co_filename, frame.f_lineno] += 1
        self.total += 1
        if self.total > self._most:
            raise TooManyVisits(self._lines.most_common(3))
        return self._on_line

    def outgrowing(self, shallow):
        """The lines that grow faster than the depth, if that is ten times `shallow`'s.

        One that runs for all layers but the first two grows 28 times. One that runs for each pair
        of layers grows 77 times or more. One that `shallow` never ran says nothing.
        """
        return {
            f"{file.removeprefix(_ROOT)}:{line}": (few, many)
            for (file, line), many in self._lines.items()
            if (few := shallow._lines[file, line]) and many > 30 * few + 300
        }
