"""Sets some of the data aside, to judge a fit by."""

import numpy as np

from physzoo.data.trajectories import Trajectories
from physzoo.errors import PhyszooError

FEWEST_ROWS = 20  # that are worth holding out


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

    lengths, count = np.array([len(t) for t in data.t]), int(share * len(data) + 0.2)
    if count:
        chosen = ((np.arange(count) + 0.5) * len(data) / count).astype(int)
        if share / 3 <= lengths[chosen].sum() / data.rows <= 2 * share:
            return part(np.setdiff1d(np.arange(len(data)), chosen)), part(chosen)
    tails = np.ceil(share * lengths).astype(int)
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
