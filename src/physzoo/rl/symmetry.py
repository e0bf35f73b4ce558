"""Checks a declared `mirror` or `invariant` against the data, before a policy is built on it.

Each channel's rate, and the reward, is regressed on the state and the inputs twice: among the
functions that have the symmetry, and with terms added that break it. For a true
symmetry those gain nothing on held-out stretches, however noisy they are.
"""

from functools import partial
from itertools import product

import numpy as np
import torch

from physzoo.errors import PhyszooError
from physzoo.rl.actor_critic import ActorCritic
from physzoo.rl.experience import Experience

FEWEST_ROWS, MOST_ROWS, MOST_NUMBERS = 40, 3000, 512  # the last in one state
UNITS, RIDGES = 96, (1e-7, 1e-4, 1e-2, 1.0)
WAVES = ((0.0, False), (0.6, False), (1.8, False), (1.8, True))  # see `_features`
FEW = 6  # numbers in a point, up to which the products of pairs count as simple terms
FOLDS, STRETCHES, WINDOW = 5, 20, 24
# A contradiction is this many standard errors, this many times the free fit's squared error more,
# and this share of the quantity's size. The last two keep luck with the features from counting.
SIGNIFICANT, WORSE, MATERIAL = 4.0, 3.0, 0.03


@torch.no_grad()
def refuse_false_symmetries(actor_critic: ActorCritic, experience: Experience) -> None:
    settings, world = actor_critic.settings, actor_critic.encoder.world
    if not (settings.mirror or settings.invariant):
        return
    runs = experience.seen
    before, after = (np.concatenate([r.x[rows] for r in runs]) for rows in (np.s_[:-1], np.s_[1:]))
    u = np.concatenate([r.u[: len(r.t) - 1] for r in runs])
    dt = np.concatenate([np.diff(r.t) for r in runs])
    changes = world.geometry.minus(world.tensor(after), world.tensor(before))
    for start in world.headings:  # a step turns with the body that takes it
        changes = world.geometry.along_heading(changes, world.tensor(before), start)
    rates = changes.numpy(force=True).reshape(len(u), -1, world.system.size) / dt[:, None, None]
    signs = actor_critic.encoder.signs.numpy(force=True)
    names = [f"the rate of {name!r}" for name in world.system.names]
    _check(actor_critic, before, u, rates, signs, names, bool(settings.mirror))
    if actor_critic.known is not None:
        # A formula is not mirrored with the data, so only an equivariant policy needs it even.
        rewards = actor_critic.known(world.tensor(after), world.tensor(u)).numpy(force=True)[:, 0]
    else:
        rewards = np.concatenate([episode.rewards for episode in experience.played])
    rows, is_mirrored = (
        np.s_[len(u) - len(rewards) :],
        actor_critic.known is None or settings.equivariant,
    )
    given = after[rows], u[rows], rewards[:, None, None], np.ones(1), ["the reward"]
    _check(actor_critic, *given, bool(settings.mirror and is_mirrored))


def _check(
    actor_critic: ActorCritic,
    x: np.ndarray,
    u: np.ndarray,
    targets: np.ndarray,
    signs: np.ndarray,
    names: list[str],
    is_mirrored: bool,
) -> None:
    """`targets` (rows, sites, quantities) at `x` and `u`; the mirror multiplies them by `signs`."""
    encoder, settings, world = (
        actor_critic.encoder,
        actor_critic.settings,
        actor_critic.encoder.world,
    )
    measured = ~np.isnan(x).all(0)
    kept = np.flatnonzero(~np.isnan(targets).all((0, 1)))
    x, targets = np.where(measured, x, 0.0), targets[..., kept]
    rows = np.flatnonzero(np.isfinite(x.reshape(len(x), -1).sum(1) + targets.sum((1, 2))))
    if len(rows) < FEWEST_ROWS or x[0].size > MOST_NUMBERS:
        return
    rows = np.concatenate(
        [part[: MOST_ROWS // STRETCHES] for part in np.array_split(rows, STRETCHES)]
    )
    states, inputs, targets = world.tensor(x[rows]), world.tensor(u[rows]), targets[rows]

    def embedded(x: torch.Tensor, u: torch.Tensor) -> np.ndarray:
        return torch.cat([world.geometry.embed(x, x).flatten(1), u], 1).numpy(force=True)

    points = embedded(states, inputs)
    images = embedded(states * encoder.signs, inputs * encoder.action_signs)
    pinned, titles = embedded(world.pinned(states), inputs), np.array(names)[kept]
    bases = [partial(_features, points, *waves) for waves in WAVES]
    trials = []
    for sign in set(signs[kept]) if is_mirrored else ():
        claim = f"mirror={settings.mirror!r}: with those signs flipped"
        trials.append((claim, [b(points) + sign * b(images) for b in bases], signs[kept] == sign))
    if settings.invariant:
        claim = f"invariant={settings.invariant!r}: without those channels"
        trials.append((claim, [basis(pinned) for basis in bases], np.ones(len(kept), bool)))
    for (claim, designs, own), window in product(trials, {1, min(WINDOW, len(rows) // STRETCHES)}):
        widened = [np.hstack([design, _features(points, *WAVES[0], points)]) for design in designs]
        widened.append(_features(points, *WAVES[-1], points))
        errors, free = (_held_out_errors(d, targets[..., own], window) for d in (designs, widened))
        _refuse_if_worse(errors, free, _averaged(targets[..., own], window), titles[own], claim)


def _averaged(rows: np.ndarray, window: int) -> np.ndarray:
    """A moving mean. A linear relation between rows survives it, and noise in a rate cancels."""
    weights = np.hanning(window + 2)[1:-1]
    return np.lib.stride_tricks.sliding_window_view(rows, window, 0) @ (weights / weights.sum())


def _features(seen: np.ndarray, reach: float, apart: bool, points: np.ndarray) -> np.ndarray:
    """Simple terms of `points`, in the spreads of those `seen`; and random waves if `reach` > 0.

    Most laws have terms in one quantity alone, so half the waves run along one axis each. With
    `apart`, all do.
    """
    spread, random = seen.std(0), np.random.default_rng(0)
    line = (points - seen.mean(0)) / np.where(spread > 1e-9 * np.abs(seen).max(0), spread, np.inf)
    size, count = line.shape[1], UNITS * bool(reach)
    waves = random.normal(size=(size, count)) * reach / size**0.5
    along = count if apart else count // 2
    waves[:, :along] *= 2 * size**0.5 * np.eye(size)[:, np.arange(along) % size]
    waves = np.cos(line @ waves + random.uniform(0, 2 * np.pi, count))
    first, second = np.triu_indices(size) if size <= FEW else np.diag_indices(size)
    return np.column_stack([np.ones(len(line)), line, line[:, first] * line[:, second], waves])


def _held_out_errors(designs: list[np.ndarray], targets: np.ndarray, window: int) -> np.ndarray:
    """The mean squared error (stretches, designs, quantities) of each at its best ridge."""
    designs, targets = [_averaged(d, window) for d in designs], _averaged(targets, window)
    flat = targets.reshape(len(targets), -1)
    stretches = np.arange(len(flat)) * STRETCHES // len(flat)
    errors = np.empty((len(designs), len(RIDGES), *flat.shape))
    for design, own in zip(designs, errors):
        for fold in range(FOLDS):
            held = stretches % FOLDS == fold
            sizes, axes = np.linalg.eigh(design[~held].T @ design[~held])
            pulls = axes.T @ (design[~held].T @ flat[~held])
            weights = pulls / (sizes.clip(0) + np.array(RIDGES)[:, None])[..., None]
            own[:, held] = np.square(design[held] @ axes @ weights - flat[held])
    squares = errors.reshape(-1, *targets.shape).mean(2)
    means = np.stack([squares[:, stretches == index].mean(1) for index in range(STRETCHES)])
    means = means.reshape(STRETCHES, len(designs), len(RIDGES), -1)
    best = np.sqrt(means).mean(0, keepdims=True).argmin(2, keepdims=True)
    return np.take_along_axis(means, best, 2)[:, :, 0]


def _refuse_if_worse(
    errors: np.ndarray, free: np.ndarray, targets: np.ndarray, names: np.ndarray, claim: str
) -> None:
    # Where no design fits well, which does best is luck. The symmetry has the benefit of that.
    errors, free = errors.min(1), free[:, np.sqrt(free).mean(0).argmin(0), np.arange(len(names))]
    size = targets.std((0, 1)) + 1e-9 * np.abs(targets).max((0, 1)) + 1e-300
    floor = np.square(MATERIAL * size) + 1e-300
    # In logarithms, a stretch on which both fits are poor counts for no more than any other.
    excess = np.log((errors + floor) / (free + floor))
    least = np.maximum(np.log1p(WORSE), SIGNIFICANT * excess.std(0) / (len(excess) - 1) ** 0.5)
    is_false = (excess.mean(0) > least) & (errors.mean(0) > (1 + WORSE) * free.mean(0))
    if is_false.any():
        worst = np.where(is_false, excess.mean(0), 0).argmax()
        shares = np.sqrt([np.median(part[:, worst]) for part in (errors, free)]) / size[worst]
        raise PhyszooError(
            f"The data contradict {claim}, {names[worst]} is predicted to "
            f"{shares[0]:.0%} of its spread, and otherwise to {shares[1]:.0%}. Correct the list of "
            "names, measure the channels from the point of symmetry, or leave the setting out. An "
            "agent keeps its settings, so one that has this cannot be the start here."
        )
