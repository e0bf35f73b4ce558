"""Sets some of the data aside, to judge a fit by."""

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError

FEWEST_ROWS = 20  # that are worth holding out


def held_rows(lengths: np.ndarray, share: float) -> np.ndarray:
    """Return how many rows to hold out at the end of each run: all or none, if that comes near."""
    if count := int(share * len(lengths) + 0.2):
        chosen = ((np.arange(count) + 0.5) * len(lengths) / count).astype(int)
        if share / 3 <= lengths[chosen].sum() / lengths.sum() <= 2 * share:
            return lengths * np.isin(np.arange(len(lengths)), chosen)
    return np.minimum(np.ceil(share * lengths).astype(int), lengths - 1)


def held_out(
    data: Trajectories, share: float, fewest_rows: int = FEWEST_ROWS
) -> tuple[Trajectories, Trajectories | None]:
    """The data to fit, and about `share` of it to judge by; None if there is too little.

    Whole runs are held out, spread over the list. With too few runs for that, the end of each is.
    """
    if not 0 <= share <= 0.5:
        raise PhyszooError(f"holdout is a share of the data from 0 to 0.5, not {share!r}.")

    def part(places: np.ndarray) -> Trajectories:
        labels = [data.labels[place] for place in places]
        return Trajectories.from_runs(data.system, [data[place] for place in places], labels)

    lengths = np.array([len(t) for t in data.t])
    tails = held_rows(lengths, share)
    if (is_held := tails == lengths).any():
        return part(np.flatnonzero(~is_held)), part(np.flatnonzero(is_held))
    ends = [
        i
        for i in np.flatnonzero(tails >= fewest_rows).tolist()
        if not np.isnan(data.x[i][-tails[i] :]).all()
    ]
    if not ends:
        return data, None
    fitted = [run.rows(0, 1 - tails[i] if i in ends else None) for i, run in enumerate(data)]
    held, labels = (
        [data[i].rows(-tails[i]) for i in ends],
        [f"{data.labels[i]} (end)" for i in ends],
    )
    return (
        Trajectories.from_runs(data.system, fitted, data.labels),
        Trajectories.from_runs(data.system, held, labels),
    )
