"""Measures engines on the calls that choose a precision, and says what to expect of later ones."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxsplit_backend.errors import Declined
from fxsplit_backend.precision import tokens
from fxsplit_backend.target import Spec
from fxsplit_backend.targets.build import Engine, Example, Fault, build
from fxsplit_backend.verify.envelope import Envelope

#: An engine runs on at least so many of the hardest calls.
HARDEST = 4
#: The logarithm of the error varies by about this from call to call. It counts as two calls.
_USUAL_SPREAD = 0.15
#: Standard deviations, and the multiple of the tolerance that they have to keep: of calls like
#: these, one in 160 is over the tolerance, and one in a thousand over 1.25 times it.
_MARGINS = ((2.5, 1.0), (3.1, NEVER := 1.25))
#: As Student's t does, the margin grows by about this over the number of independent calls.
_NARROWNESS, _LEAST_VARIETY = 1.5, 3


@dataclass(frozen=True)
class Measured:
    """`errors` has one for each call, which is 0 if it was not run.

    `on_tokens` has the means of `tokens.next_token`, if there are a language model's logits.
    """

    engine: Engine
    errors: Sequence[float]
    envelope: Envelope
    on_tokens: dict[str, float]


class Bench:
    """Holds the calls, with PyTorch's results. `hardest_first` orders them by the latest errors."""

    def __init__(self, calls: Sequence[Example]) -> None:
        self.calls, self.wanted = calls, [call.on_host() for call in calls]
        self.hardest_first = list(range(len(calls)))
        self.logits = tokens.logits_among(calls[0].module)

    def measure(self, spec: Spec, *, limit: float = math.inf) -> Measured | Fault:
        """Builds an engine. After the hardest calls, it stops at an error over `limit`."""
        if isinstance(engine := build(self.calls[0].region(), spec), Fault):
            return engine
        errors, envelope, on_tokens = [0.0] * len(self.calls), Envelope(self.calls[0].module), []
        for count, i in enumerate(self.hardest_first, 1):
            got: Any = engine.run(self.calls[i].inputs)
            if isinstance(got, Fault):
                return got
            if isinstance(got, Declined):
                errors[i] = math.inf
            else:
                errors[i] = tokens.error_of(self.calls[i].module, spec, got, self.wanted[i])
                envelope.add(self.calls[i].args, got)
                if (at := self.logits) is not None:
                    on_tokens.append(tokens.next_token(got[at], self.wanted[i][at]))
            if count >= HARDEST and max(errors) > limit:
                break
        self.hardest_first.sort(key=lambda i: -errors[i])
        keys = on_tokens[0] if on_tokens else ()
        means = {key: statistics.fmean(each[key] for each in on_tokens) for key in keys}
        return Measured(engine, errors, envelope, means)


def likely_worst(errors: Sequence[float], variety: float = math.inf) -> float:
    """What few later calls will exceed, if errors are log-normal.

    Fewer calls widen the margin, and so do calls that differ in few ways, which is their `variety`.
    """
    if not 0 < (worst := max(errors)) < math.inf:
        return worst
    logs = [math.log(max(error, worst / 10)) for error in errors]
    mean, count = statistics.fmean(logs), len(logs)
    variance = (sum((x - mean) ** 2 for x in logs) + 2 * _USUAL_SPREAD**2) / (count + 1)
    spread = math.sqrt(variance * (1 + 1 / count)) * (
        1 + _NARROWNESS / max(variety, _LEAST_VARIETY)
    )
    return max(worst, *(math.exp(mean + k * spread) / multiple for k, multiple in _MARGINS))
