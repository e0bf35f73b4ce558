"""Fit public logs of plants with `auto` and its defaults, and score free runs on their test files.

python benchmarks/plants.py [NAME ...] [--seed N]

The files are read from $PHYSZOO_DATA. A score is the RMSE over each channel's standard deviation in
the test data, averaged over the channels. Free runs start after 50 rows.
"""

import argparse
import os
import time
import warnings
from pathlib import Path

import numpy as np

import physzoo as pz


def daisy(name, outputs, inputs, window=None):
    names = (
        [f"{letter}{i + 1}" for i in range(n)] for letter, n in (("y", outputs), ("u", inputs))
    )
    return f"daisy/{name}", *names, window


# name: (folder, outputs, inputs, rows in a free run or None for all)
CASES = {
    "exchanger": daisy("exchanger", 1, 1),
    "dryer": daisy("dryer", 1, 1),
    "robot_arm": daisy("robot_arm", 1, 1),
    "glassfurnace": daisy("glassfurnace", 6, 3),
    "cd_player_arm": daisy("cd_player_arm", 2, 2),
    "steamgen": daisy("steamgen", 4, 4),
    "thermic_res_wall": daisy("thermic_res_wall", 1, 2),
    "ballbeam": daisy("ballbeam", 1, 1, 20),
    "tclab": ("tclab", ["T1", "T2"], ["Q1"], None),
    "race_car": (
        "race_car",
        ["vx", "vy", "omega"],
        ["delta", "throttle_ped_cmd", "brake_ped_cmd"],
        50,
    ),
}


def read(case, split):
    folder, outputs, inputs, _ = CASES[case]
    system = pz.System(list(map(pz.Scalar, outputs)), list(map(pz.Input, inputs)))
    return pz.read_logs(Path(os.environ["PHYSZOO_DATA"], folder, f"{split}*.csv"), system)


def score(model, test, rows):
    """The model's, and that of holding the last value."""
    horizon = rows and rows * float(np.median(test.intervals))
    scores = pz.evaluate(model, test, past=50, horizon=horizon)
    deviations = np.nanstd(np.concatenate(test.x), 0)
    return [
        np.mean([*errors.values()] / deviations) for errors in (scores.rmse, scores.persistence)
    ]


def measure(case, seed):
    train, test = read(case, "train"), read(case, "test")
    began = time.process_time()
    with warnings.catch_warnings(action="ignore", category=pz.FitWarning):
        model = pz.fit("auto", train, seed=seed)
    seconds = time.process_time() - began
    (error, still), whole = score(model, test, CASES[case][3]), score(model, test, None)
    print(
        f"{case}, seed {seed}: {error:.3g} (holding {still:.3g}); over whole files {whole[0]:.3g} "
        f"(holding {whole[1]:.3g}); {seconds:.0f} CPU s"
    )
    for row in model.facts["ranking"]:
        print(f"    {row['model']}: {row['error'] and round(row['error'], 4)} {row['note']}")
    print("    notes:", *(note["kind"] for note in model.facts["notes"]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for case in arguments.cases or CASES:
        measure(case, arguments.seed)
