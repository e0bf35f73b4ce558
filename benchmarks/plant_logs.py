"""Public logs of plants, read from $PHYSZOO_DATA, and the score that every method gets on them.

A score is the RMSE of free runs over each channel's standard deviation in the scored data, averaged
over the channels. The first free run starts after 50 rows, and each sees up to 200 rows before it.
"""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

import physzoo as pz

FIRST, PAST = 50, 200


class Plant(NamedTuple):
    folder: str
    system: pz.System
    window: int | None = None  # rows in a free run; None for all

    def read(self, split):
        return pz.read_logs(
            Path(os.environ["PHYSZOO_DATA"], self.folder, f"{split}*.csv"), self.system
        )

    @property
    def scored(self):
        return [i for i, c in enumerate(self.system.columns) if not isinstance(c, pz.Velocity)]

    def windows(self, data):
        """Yield t, the past, u and the rows to predict."""
        for t, x, u in data:
            rows = self.window or len(t) - FIRST
            for start in range(FIRST, len(t) - rows + 1, rows):
                seen = slice(max(start - PAST, 0), start + rows)
                yield t[seen], x[seen.start : start], u[seen], x[start : seen.stop]

    def score(self, predict, data):
        """`predict(t, past, u)` returns a row for each of `t`."""
        with np.errstate(all="ignore"):
            misses = [predict(t, past, u)[len(past) :] - x for t, past, u, x in self.windows(data)]
            errors = np.sqrt(np.mean(np.concatenate(misses) ** 2, 0))
        score = np.mean((errors / np.concatenate(data.x).std(0))[self.scored])
        return float(score) if np.isfinite(score) else np.inf


def last_quarter(data):
    """Split runs in two. Four or more runs stay whole."""
    if len(data) >= 4:
        parts = list(data)[: -(len(data) // 4)], list(data)[-(len(data) // 4) :]
    else:
        cuts = [(run, 3 * len(run.t) // 4) for run in data]
        parts = [run.rows(0, cut) for run, cut in cuts], [run.rows(cut) for run, cut in cuts]
    return [pz.Trajectories.from_runs(data.system, part) for part in parts]


def scalars(outputs, inputs):
    return pz.System(list(map(pz.Scalar, outputs)), list(map(pz.Input, inputs)))


def daisy(name, outputs, inputs, window=None):
    names = ([f"{c}{i + 1}" for i in range(n)] for c, n in (("y", outputs), ("u", inputs)))
    return Plant(f"daisy/{name}", scalars(*names), window)


JOINTS = range(1, 7)
ARM = pz.System(
    [*(pz.Angle(f"q{i}") for i in JOINTS), *(pz.Velocity(f"w{i}", of=f"q{i}") for i in JOINTS)],
    [pz.Input(f"u{i}") for i in JOINTS],
)
CAR = scalars(["vx", "vy", "omega"], ["delta", "throttle_ped_cmd", "brake_ped_cmd"])
PLANTS = {
    "exchanger": daisy("exchanger", 1, 1),
    "dryer": daisy("dryer", 1, 1),
    "robot_arm": daisy("robot_arm", 1, 1),
    "glassfurnace": daisy("glassfurnace", 6, 3),
    "cd_player_arm": daisy("cd_player_arm", 2, 2),
    "steamgen": daisy("steamgen", 4, 4),
    "thermic_res_wall": daisy("thermic_res_wall", 1, 2),
    "ballbeam": daisy("ballbeam", 1, 1, 20),
    "tclab": Plant("tclab", scalars(["T1", "T2"], ["Q1"])),
    "race_car": Plant("race_car", CAR, 50),
    "schunk_arm": Plant("schunk_arm", ARM, 50),
}
