"""Sets some of the data aside, to judge a fit by."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from physzoo.data.trajectories import Run, Trajectories
from physzoo.errors import PhyszooError

FEWEST_ROWS = 20  # that are worth holding out


Split = tuple[Trajectories, Trajectories | None]


def held_rows(lengths: np.ndarray, share: float) -> np.ndarray:
    """Return how many rows to hold out at the end of each run: all or none, if that comes near."""
    if count := int(share * len(lengths) + 0.2):
        chosen = ((np.arange(count) + 0.5) * len(lengths) / count).astype(int)
        if share / 3 <= lengths[chosen].sum() / lengths.sum() <= 2 * share:
            return lengths * np.isin(np.arange(len(lengths)), chosen)
    return np.minimum(np.ceil(share * lengths).astype(int), lengths - 1)


def held_out(data: Trajectories, share: float, fewest_rows: int = FEWEST_ROWS) -> Split:
    """The data to fit, and about `share` of it to judge by; None if there is too little.

    Whole runs are held out, spread over the list. With too few runs for that, the end of each is.
    """
    return next(folds(data, share, fewest_rows))


def folds(data: Trajectories, share: float, fewest_rows: int = FEWEST_ROWS) -> Iterator[Split]:
    """Yield the splits of a blocked cross-validation. The first is that of `held_out`."""
    if not 0 <= share <= 0.5:
        raise PhyszooError(f"holdout is a share of the data from 0 to 0.5, not {share!r}.")

    def part(pieces: Iterable[tuple[int, int, int, str]]) -> Trajectories:
        kept = [piece for piece in pieces if piece[2] - piece[1] >= 2]
        runs = [data[run].rows(start, stop) for run, start, stop, _ in kept]
        return Trajectories.from_runs(data.system, runs, [data.labels[k[0]] + k[3] for k in kept])

    def spread(count: int) -> list[int]:
        """Any first few of them lie far apart."""
        return [*range(0, count, 2), *range(1, count, 2)]

    lengths = np.array([len(t) for t in data.t])
    tails = held_rows(lengths, share)
    if (is_held := tails == lengths).any():
        for shift in spread(len(data) // is_held.sum()):
            chosen = np.roll(is_held, shift)
            fitted, held = (
                part((run, 0, lengths[run], "") for run in np.flatnonzero(side).tolist())
                for side in (~chosen, chosen)
            )
            yield fitted, held
        return
    for block in spread(int(1 / max(share, 0.01) + 1e-9)) if share else ():
        stops = lengths - block * tails
        starts = (stops - tails).clip(min=0)
        cut = [
            run
            for run in np.flatnonzero(stops - starts >= fewest_rows * 0.8 ** bool(block)).tolist()
            if not np.isnan(data.x[run][starts[run] : stops[run]]).all()
        ]
        if not cut:
            break
        pieces = [(i, 0, starts[i] + 1 if i in cut else n, "") for i, n in enumerate(lengths)]
        pieces += [(i, stops[i], lengths[i], f" from row {stops[i]}") for i in cut]
        label = f" (block {block})" if block else " (end)"
        yield part(pieces), part((run, starts[run], stops[run], label) for run in cut)
    else:
        block = int(bool(share))
    if not block:
        yield data, None


def interleaved_split(data: Trajectories, rows: int, folds: int) -> Split:
    """Hold out one stretch of `rows` in every `folds`, all through the runs."""
    sides: tuple[list[Run], list[Run]] = ([], [])
    stretches = itertools.count()
    for run in data:
        starts = range(0, len(run.t) - 1, rows)
        for is_held, group in itertools.groupby(starts, lambda _: next(stretches) % folds == 1):
            own = list(group)
            sides[is_held].append(run.rows(own[0], own[-1] + rows + 1))
    if not sides[1]:
        return data, None
    fitted, held = (Trajectories.from_runs(data.system, side) for side in sides)
    return fitted, held
