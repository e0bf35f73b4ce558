"""Peers for plants.py. Each takes a plant, its training runs and a seed, and returns `predict`.

Each chooses its settings by the plant's own score on the last quarter of the training runs.
"""

import contextlib
import copy
import io
import time
from functools import partial
from itertools import product

import numpy as np
import torch
from plant_logs import last_quarter

DEEPSI_SECONDS = 120  # of CPU, as physzoo has


def tuned(plant, data, fit, settings):
    fitted, held = last_quarter(data)

    def error(setting):
        try:
            return plant.score(fit(fitted, *setting), held)
        except (np.linalg.LinAlgError, ValueError):
            return np.inf

    # Fitted to all the runs, a setting can turn unstable. Then the next best is taken.
    refits = ((fit(data, *setting), error(setting)) for setting in sorted(settings, key=error))
    return next(predict for predict, before in refits if plant.score(predict, held) < 2 * before)


def arx(plant, data, seed):
    """Least squares on past outputs and inputs, with feedthrough and an offset."""

    def fit(data, outputs, inputs):
        def causes(x, u, rows):
            parts = [x[rows - lag] for lag in range(1, outputs + 1)]
            parts += [u[rows - lag] for lag in range(inputs + 1)]
            return np.hstack([*parts, np.ones((len(rows), 1))])

        rows = [np.arange(inputs, len(t)) for t in data.t]
        design = np.vstack(list(map(causes, data.x, data.u, rows)))
        weights = np.linalg.lstsq(design, np.vstack([x[r] for x, r in zip(data.x, rows)]))[0]

        def predict(t, past, u):
            x = np.resize(past, (len(t), past.shape[1]))
            for row in range(len(past), len(t)):
                before = x[row - outputs : row][::-1], u[row - inputs : row + 1][::-1]
                x[row] = np.r_[before[0].ravel(), before[1].ravel(), 1] @ weights
            return x

        return predict

    return tuned(plant, data, fit, [(n, m) for n in (1, 2, 4, 8, 16) for m in (n, 32)])


def sippy(plant, data, seed):
    """Its subspace methods, over orders and horizons. It takes one run, so runs are joined."""
    from sippy_unipi import system_identification

    def fit(data, method, order, horizon):
        x, u = np.concatenate(data.x)[:6000], np.concatenate(data.u)[:6000]
        (x0, x1), (u0, u1) = ((part.mean(0), part.std(0)) for part in (x, u))
        with contextlib.redirect_stdout(io.StringIO()):
            found = system_identification(
                *(((x - x0) / x1).T, ((u - u0) / u1).T, method),
                SS_f=horizon,
                SS_p=horizon,
                SS_fixed_order=order,
                SS_D_required=True,
            )
        a, b, c, d, gain = map(np.asarray, (found.A, found.B, found.C, found.D, found.K))
        gain = gain if gain.size else np.zeros(c.T.shape)

        def predict(t, past, u):
            """A Kalman predictor along the past, from the first state that fits it best."""
            u, y = (u - u0) / u1, (past - x0) / x1
            states, rows = np.c_[np.zeros(len(a)), np.eye(len(a))], []
            for row in range(len(y)):
                rows.append(c @ states)
                rows[-1][:, 0] += d @ u[row] - y[row]
                states = a @ states - gain @ rows[-1]
                states[:, 0] += b @ u[row]
            misses = np.vstack(rows)
            state = states @ np.r_[1, np.linalg.lstsq(misses[:, 1:], -misses[:, 0], 1e-6)[0]]
            later = []
            for held in u[len(y) :]:
                later.append(c @ state + d @ held)
                state = a @ state + b @ held
            return np.vstack([past, x0 + x1 * np.array(later)])

        return predict

    orders = sorted({2, 3, 4, 6, 8, 12, data.system.size, 2 * data.system.size})
    return tuned(plant, data, fit, list(product(("N4SID", "MOESP"), orders, (10, 20))))


def deepsi(plant, data, seed):
    """SUBNET by Adam, in three settings. The best goes on for half of the time."""
    import deepSI
    from deepSI.fitting import compute_NMSE, data_batcher

    fitted, held = last_quarter(data)
    runs = [deepSI.Input_output_data(u=run.u, y=run.x) for run in fitted]
    inputs, outputs, norm = deepSI.get_nu_ny_and_auto_norm(runs)

    @torch.no_grad()
    def predict(model, t, past, u):
        known = len(past)
        parts = u[known - model.nb : known], past[known - model.na :], u[known:]
        later = model(*(torch.tensor(part[None], dtype=torch.float32) for part in parts))
        return np.vstack([past, later[0].numpy()])

    def trained(model, steps, rate, seconds):
        """Return the least held-out error, with the model that had it."""
        arrays, places = model.create_arrays(runs, T=steps)
        batches = data_batcher(*arrays, batch_size=64, indices=places, seed=seed)
        optimizer, began = torch.optim.Adam(model.parameters(), rate), time.process_time()
        best = np.inf, copy.deepcopy(model), steps
        while (share := (time.process_time() - began) / seconds) < 1:
            optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - share) + 0.02)
            for _, batch in zip(range(100), batches):
                optimizer.zero_grad()
                compute_NMSE(model, *batch).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            if (error := plant.score(partial(predict, model), held)) < best[0]:
                best = error, copy.deepcopy(model), steps
        return best

    torch.manual_seed(seed)
    trials = []
    for extra, lags, steps in ((3, 10, 20), (3, 20, 60), (8, 20, 40)):
        order = data.system.size + extra
        model = deepSI.SUBNET(inputs, outputs, norm, order, lags, lags, feedthrough=True)
        trials.append(trained(model, steps, 2e-3, DEEPSI_SECONDS / 6))
    best = min(trials, key=lambda trial: trial[0])
    trials.append(trained(copy.deepcopy(best[1]), best[2], 1e-3, DEEPSI_SECONDS / 2))
    return partial(predict, min(trials, key=lambda trial: trial[0])[1])
