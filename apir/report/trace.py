"""The timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

from typing import Any

from apir.cost.step import Estimate
from apir.cost.step.records import LEVEL_NAMES

_STEPS = "steps"
_THREADS = {_STEPS: 0, "blocking": 1, "background": 2, "network": 3}


def chrome_trace(estimate: Estimate) -> dict[str, Any]:
    """A process for each stage. Times are in microseconds."""
    events: list[dict[str, Any]] = []
    for number, stage in enumerate(estimate.stages):
        events.append({"ph": "M", "pid": number, "name": "process_name", "args": {"name": f"stage {number}"}})
        threads = [span.kind if span.kind in _THREADS else _STEPS for span in stage.spans]
        for name in dict.fromkeys(threads):
            events.append(
                {"ph": "M", "pid": number, "tid": _THREADS[name], "name": "thread_name", "args": {"name": name}}
            )
        for span, thread in zip(stage.spans, threads):
            # Whole nanoseconds, so that rounding makes no span overlap the next.
            start, end = round(span.start * 1e9), round(span.end * 1e9)
            event = {"ph": "X", "pid": number, "tid": _THREADS[thread], "name": span.name, "cat": span.kind}
            source = {"args": {"source": str(span.location)}} if span.location else {}
            events.append(event | {"ts": start / 1e3, "dur": (end - start) / 1e3} | source)
        for seconds, levels in stage.memory:
            held = stage.resting._asdict() | dict(zip(LEVEL_NAMES, levels))
            events.append({"ph": "C", "pid": number, "name": "memory", "ts": round(seconds * 1e6, 3), "args": held})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
