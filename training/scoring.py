"""A released model's errors by horizon, beside those of the best linear model."""

from typing import Any

import numpy as np
import torch
from sources import Source

import physzoo as pz

SHARES = (0.25, 0.5, 1.0)  # of a recipe's horizon
MOST_COLUMNS = 13
LINEAR_SECONDS = 40
LAGS = (1, 2, 4, 8, 16)
MOST_CAUSES = 500


class ARX(pz.Dynamics):
    """Least squares on the last `lags` rows and inputs. On many channels it beats `linear`."""

    family = "arx"

    def __init__(self, data: pz.Trajectories, lags: int) -> None:
        super().__init__(data.system, lags=lags)
        self.double().adapt(data)
        self.facts["step"] = float(np.median(data.intervals))
        causes, effects = [], []
        for _, x, u in data:
            rows, now = np.nan_to_num(np.c_[x, u]), np.arange(lags - 1, len(x) - 1)
            causes.append(
                np.hstack([*(rows[now - k] for k in range(lags)), np.ones((len(now), 1))])
            )
            effects.append(rows[now + 1, : data.system.size])
        self.weights = self.tensor(np.linalg.lstsq(np.vstack(causes), np.vstack(effects), 1e-9)[0])

    @property
    def memory(self) -> int:
        return self.options["lags"]

    def initial(self, x: torch.Tensor) -> pz.State:
        x = super().initial(x).x
        row = torch.cat([x, self.scales.input_center.expand(len(x), -1)], 1)
        return pz.State(x, row.repeat(1, self.memory - 1))

    def advance(self, state: pz.State, u: torch.Tensor, *_: Any) -> pz.State:
        rows = torch.cat([state.x, u, state.hidden], 1)
        return pz.State(
            rows @ self.weights[:-1] + self.weights[-1], rows[:, : state.hidden.shape[1]]
        )


def linear_models(train: pz.Trajectories) -> list[pz.Dynamics]:
    if train.system.domain is not None:
        return [pz.fit("pde", train, linear=True)]
    width = train.system.size + len(train.system.inputs)
    is_whole = not any(np.isnan(x[:, train.measured]).any() for x in train.x)
    lags = [n for n in LAGS if is_whole and n * width <= MOST_CAUSES]
    return [pz.fit("linear", train, seconds=LINEAR_SECONDS), *(ARX(train, n) for n in lags)]


def scores(model: pz.Dynamics, runs: Source) -> dict[str, Any]:
    """The linear model is the one that does best on the test data, at each horizon apart."""
    test, names = runs.test, runs.test.system.names
    rows = np.ma.masked_invalid(np.vstack([x.reshape(-1, len(names)) for x in test.x]))
    spreads = dict(zip(names, rows.std(0).filled(0)))

    def pooled(rmse: dict[str, float]) -> float:
        shares = [error / spreads[name] for name, error in rmse.items() if spreads[name] > 1e-9]
        return float(np.sqrt(np.mean(np.square(np.nan_to_num(shares, nan=np.inf).clip(0, 1e9)))))

    whole = runs.scoring.get("horizon")
    length = whole or float(np.median([t[-1] - t[runs.scoring["past"] - 1] for t in test.t]))
    peers, by_horizon = linear_models(runs.train), {}
    for share in SHARES:
        scoring = runs.scoring | {"horizon": whole if share == 1 else share * length}
        found = pz.evaluate(model, test, **scoring)
        linear = min((pz.evaluate(peer, test, **scoring).rmse for peer in peers), key=pooled)
        rmse = {
            "this model": found.rmse,
            "a linear model": linear,
            "holding the last measurement": found.persistence,
        }
        by_horizon[f"{share * length:.3g} s"] = {label: pooled(row) for label, row in rmse.items()}
    span = f"of {whole:g} s" if whole else "to the end"
    return {
        "protocol": f"{found.windows} free runs {span}, on the test data.",
        "rmse": rmse if len(found.rmse) <= MOST_COLUMNS else {},
        "by_horizon": by_horizon,
    }
