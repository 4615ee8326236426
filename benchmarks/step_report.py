"""The targets of the step-time benchmark, and its tables."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

TOLERANCE = 1e-4
SHARE_OF_RATE = 0.6
ROWS = {
    "dp": ("DistributedDataParallel", {"eager": 1.15, "inductor": 1.1}),
    "fsdp": ("FSDP2", {"eager": 1.6, "inductor": 1.5}),
    "tp": ("DTensor tensor parallel", {"eager": 1.4, "inductor": 1.25}),
    "1f1b": ("pipelining, 1F1B beside 1F1B", {"eager": 1.15, "inductor": 1.15}),
    "pp": ("pipelining, best beside best", {"eager": 1.1, "inductor": 1.1}),
    "decode": ("DTensor, a decoding step", {"eager": 1.5}),
}
METHOD = """\
- Both sides take turns in the same two processes, with the same optimizer, threads and allocator settings. A step's
  time is the slower rank's. With `inductor`, the peers have `torch.compile` on each layer, the last norm and the loss.
- A tool's settings and schedules first meet in short heats. The fastest is then timed afresh. In a run of both
  backends, `inductor` takes the winners of `eager`'s heats; only DTensor's plans meet again.
- A speed-up is the median ratio of the peer's step to apir's neighbouring step, with the quartiles of that ratio.
- A peak is the fuller rank's tensor memory in MiB, apir's with its shared memory, beside the peer's.
- The floor is the plain model on half the batch, with no traffic.
- The share is the time that the weights' matrix products need at the rate of a large `torch.mm` on both ranks at once,
  over the time of apir's whole step. That `torch.mm` takes turns with the sides, and both times are medians.
- Each side's first losses are compared with those of the uncompiled model on one device."""


class Result(NamedTuple):
    """One cell of the table. Each list has apir's entry, then the peer's."""

    model: str
    backend: str
    row: str
    names: list[str]
    seconds: list[list[float]]
    peaks: list[int]
    errors: list[float]
    at_full_rate: float
    """The seconds that a step's matrix products would take; 0 for decoding, which is bound by memory."""
    floor: float | None

    @property
    def quartiles(self) -> list[float]:
        return statistics.quantiles([theirs / ours for ours, theirs in zip(*self.seconds)], method="inclusive")

    @property
    def target(self) -> float:
        return ROWS[self.row][1][self.backend]

    @property
    def share(self) -> float:
        return self.at_full_rate / statistics.median(self.seconds[0])

    def __str__(self) -> str:
        return f"{self.model}, {self.backend}, against {ROWS[self.row][0]}"


def line_for(result: Result) -> str:
    sides = zip(result.names, map(statistics.median, result.seconds), result.peaks, result.errors)
    texts = [f"{name} {1000 * s:.1f} ms, {peak / 2**20:.0f} MiB, loss error {e:.0e}" for name, s, peak, e in sides]
    floor = f"; floor {1000 * result.floor:.1f} ms" if result.floor else ""
    return f"{result}: {_speed_up(result)}; {'; '.join(texts)}{floor}"


def tables_for(results: Sequence[Result]) -> str:
    backends = list(dict.fromkeys(result.backend for result in results))
    columns = [f"`{backend}`: speed-up | target | step (ms) | peak (MiB)" for backend in backends]
    lines = [f"| model | against | {' | '.join(columns)} |", "|---|---|" + "--:|" * 4 * len(backends)]
    cells = {(result.model, result.row, result.backend): _cells(result) for result in results}
    models = list(dict.fromkeys(result.model for result in results))
    for model, row in ((model, row) for model in models for row in ROWS):
        if any((model, row, backend) in cells for backend in backends):
            filled = (cells.get((model, row, backend), " | " * 3) for backend in backends)
            lines.append(f"| {model} | {ROWS[row][0]} | {' | '.join(filled)} |")
    lines.append("")
    floors = {result.model: f" The floor is {1000 * result.floor:.0f} ms." for result in results if result.floor}
    for best in _best_of_each_model(results):
        lines.append(
            f"{best.model}: the best step ({best.row}, {best.backend}) reaches {best.share:.0%} of the matrix-product "
            f"rate; the target is {SHARE_OF_RATE:.0%}.{floors.get(best.model, '')}"
        )
    return "\n".join(lines)


def misses_of(results: Sequence[Result], only_losses: bool) -> list[str]:
    misses = [
        f"{result}: the losses of {name} differ from the uncompiled model's by {error:.1e}"
        for result in results
        for name, error in zip(result.names, result.errors)
        if not error <= TOLERANCE
    ]
    return misses if only_losses else [*misses, *_missed_targets(results)]


def _missed_targets(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        if result.quartiles[1] < result.target:
            yield f"{result}: {result.quartiles[1]:.3f} times as fast, and the target is {result.target}"
        if result.peaks[0] > result.peaks[1] and result.row != "decode":
            yield f"{result}: {result.peaks[0] / result.peaks[1]:.3f} times the memory"
    for best in _best_of_each_model(results):
        if best.share < SHARE_OF_RATE:
            yield f"{best.model}: the best step reaches {best.share:.0%} of the matrix-product rate"


def _best_of_each_model(results: Sequence[Result]) -> list[Result]:
    """By the step's time: the largest share would favour the moment at which the large product was disturbed."""
    trained = [result for result in results if result.at_full_rate]
    trained.sort(key=lambda result: -statistics.median(result.seconds[0]))
    return list({result.model: result for result in trained}.values())


def _speed_up(result: Result) -> str:
    low, median, high = result.quartiles
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def _cells(result: Result) -> str:
    steps = " / ".join(f"{1000 * statistics.median(each):.{result.row == 'decode':d}f}" for each in result.seconds)
    peaks = " / ".join(f"{peak / 2**20:.0f}" for peak in result.peaks)
    return f"{_speed_up(result)} | {result.target} | {steps} | {peaks}"
