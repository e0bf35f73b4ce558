"""`rssm`: a recurrent state-space model, Dreamer's world model. It knows no physics.

    h[k+1] = GRU(h[k], s[k], x[k], u[k])
    s[k+1] ~ prior(h[k+1])  or  posterior(h[k+1], x[k+1])
    x[k+1] = x[k] + dt (direct(x[k], u[k]) + decode(h[k+1], s[k+1]))

s is Gaussian; a step samples it when given a generator and takes its mean otherwise. Unlike
Dreamer's, the decoder gives the increment and the core reads x, so that angles run on and wrappers
that move x are heeded. `direct` is fitted first, and the recurrent part learns what that leaves.
It is discrete, and guarantees nothing.
Hafner et al., "Learning Latent Dynamics for Planning from Pixels" (2019) and "Mastering Atari with
Discrete World Models" (2021).
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from physzoo.data.trajectories import Trajectories
from physzoo.data.windows import Batch
from physzoo.dynamics.state import State
from physzoo.models.fit_options import FitOptions
from physzoo.models.interface import Discrete, Learner
from physzoo.models.layers import Network, refuse_domain, whole_number
from physzoo.models.linear.linear import Linear
from physzoo.models.neural.mlp import match_increments, step_inputs
from physzoo.models.windows_loss import WindowLoss
from physzoo.numerics.adam import Plan, descend
from physzoo.system.system import System

PRIOR_SHARE = 0.8  # of the divergence's gradient, which moves the prior; the rest, the posterior
LEAST_DEVIATION, LINEAR_MEMORY = 1e-3, 12
THOROUGH = Plan(((8, 0.7, 64), (24, 0.3, 32)), updates=1000, rate=1e-2)
QUICK = Plan(((8, 1.0, 32),), updates=150, rate=6e-3)


class RSSM(Discrete):
    """`hidden` holds h, of size `recurrent`, and then s, of size `stochastic`.

    With an `order`, a linear model of that order takes the place of `direct`, and the recurrent
    part starts at zero beside it. Its state ends `hidden`.
    """

    family = "rssm"
    left: Tensor  # (channels,) the size of what `direct` leaves, as a share of the rates

    def __init__(
        self,
        system: System,
        *,
        recurrent: int = 16,
        stochastic: int = 4,
        width: int = 16,
        order: int = 0,
    ) -> None:
        super().__init__(
            system, recurrent=recurrent, stochastic=stochastic, width=width, order=order
        )
        refuse_domain(system, self.family)
        self.sizes = [
            whole_number(recurrent, "recurrent", 1, 4096),
            whole_number(stochastic, "stochastic", 1, 4096),
        ]
        embedded = self.geometry.embedded_size
        seen = embedded + len(system.inputs) + 1
        self.start = nn.Linear(embedded, recurrent)
        self.gates = nn.Linear(seen + stochastic + recurrent, 3 * recurrent)
        self.prior = nn.Linear(recurrent, 2 * stochastic)
        self.posterior = Network(recurrent + system.size, 2 * stochastic, width, 1)
        self.decoder = Network(seen + recurrent + stochastic, system.size, width, 1)
        self.direct = Network(seen, system.size, 16, 2).requires_grad_(False)
        self.register_buffer("left", torch.ones(system.size))
        self.linear = Linear(system, order=order).requires_grad_(False) if order else None
        if self.linear is not None:
            self.linear.facts = self.facts
            for layer in (self.direct.output, self.decoder.output):
                nn.init.zeros_(layer.weight)

    @property
    def memory(self) -> int:
        return 3 if self.linear is None else LINEAR_MEMORY

    def initial(self, x: Tensor) -> State:
        x = super().initial(x).x
        h = self.start(self.scales.state(x)).tanh()
        own = x[:, :0] if self.linear is None else self.linear.initial(x).hidden
        return State(x, torch.cat([h, self._prior(h)[0], own], 1))

    def observe(self, state: State, x: Tensor) -> State:
        h, s, own = self._parts(state)
        inferred = self._posterior(h, self._prior(h), state.x, x)[0]
        s = torch.where(x.isnan().all(1, keepdim=True), s, inferred)
        return State(super().observe(state, x).x, torch.cat([h, s, own], 1))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        seen, h = self._recur(state, u, dt)
        s, deviation = self._prior(h)
        if generator is not None:
            noise = torch.randn(s.shape, generator=generator, device=generator.device)
            s = s + deviation * noise.to(s)
        base, own = self._linear_step(state, u, dt)
        return State(self._decode(base, seen, h, s, dt), torch.cat([h, s, own], 1))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The sum's logarithm is the evidence bound, with the noise level unknown, averaged with
        the log error of free runs. Each window is followed for up to `memory` rows, then free.
        """
        state, (windows, steps) = self.initial(batch.start), batch.dt.shape
        followed = torch.randint(self.memory + 1, (windows, 1), device=batch.dt.device)
        is_even = (self.substeps(batch.dt) == 1).cumprod(1).bool()  # a window ends at a gap
        x = batch.x[:, 1:].masked_fill(~is_even[..., None], torch.nan)
        rebuilt, predicted, divergence = [], [], []
        for row in range(steps):
            dt = batch.dt[:, row].where(is_even[:, row], self.facts.get("step", 1.0))
            seen, h = self._recur(state, batch.u[:, row], dt)
            prior = self._prior(h)
            base, own = self._linear_step(state, batch.u[:, row], dt)
            ahead = self._decode(base, seen, h, prior[0], dt)
            predicted.append(ahead)
            after = State(ahead, torch.cat([h, prior[0], own], 1))
            if row <= self.memory:
                mean, deviation = self._posterior(h, prior, ahead, x[:, row])
                s = mean + deviation * torch.randn_like(mean)
                rebuilt.append(self._decode(base, seen, h, s, dt))
                divergence.append(_balanced((mean, deviation), prior))
                observed = State(super().observe(after, x[:, row]).x, torch.cat([h, mean, own], 1))
                after = observed.where((followed[:, 0] > row) & ~x[:, row].isnan().all(1), after)
            state = after
        counted = (followed >= torch.arange(len(rebuilt)).to(followed)) & is_even[:, : len(rebuilt)]
        targets = x[:, : len(rebuilt)].masked_fill(~counted[..., None], torch.nan)
        misfit = self._misfit(torch.stack(rebuilt, 1), targets)
        fit = (misfit * self._misfit(torch.stack(predicted, 1), x)).sqrt()
        cost = (torch.stack(divergence, 1) * counted).sum() / (~targets.isnan()).sum().clamp(min=1)
        return {"prediction": fit, "divergence": fit * cost.clamp(max=30).expm1()}

    def learner(self) -> Learner:
        return self._learn

    def _learn(self, data: Trajectories, fitting: FitOptions) -> None:
        if self.linear is not None and not fitting.warm:
            assert fitting.learn is not None
            steps = {name: self.facts.pop(name) for name in ("longest_step", "step_range")}
            fitting.learn(self.linear.requires_grad_(), data, replace(fitting, penalties=()))
            self.linear.requires_grad_(False)
            self.facts |= steps
            del self.facts["estimation"]
            missed = self.tensor(self.facts["error"]) / (self.scales.rate * self.facts["step"])
            self.left.copy_(missed.nan_to_num(1).clamp(1e-3, 1))
        elif self.linear is None and not fitting.final:
            errors = match_increments(self, self.direct, data)
            if errors is not None and not fitting.penalties:  # which only the recurrent part obeys
                self.left.copy_((3 * errors).clamp(1e-3, 1))  # single steps err more than averages
        plan = QUICK if fitting.quick else THOROUGH
        plan = replace(plan, updates=int(plan.updates * self.left.max().clamp(min=0.15)))
        self.facts["loss"] = min(
            descend(WindowLoss([self], [data], fitting), fitting.applied_to(plan))[1], 1e30
        )

    def _misfit(self, x: Tensor, measured: Tensor) -> Tensor:
        """The geometric mean over the measured channels of their mean squared errors."""
        counts = (~measured.isnan()).sum((0, 1))
        squares = self.scales.error(x, measured).square().sum((0, 1)) / counts.clamp(min=1)
        return (((squares + 1e-14).log() * counts).sum() / counts.sum().clamp(min=1)).exp()

    def _parts(self, state: State) -> tuple[Tensor, ...]:
        return state.hidden.tensor_split([self.sizes[0], sum(self.sizes)], 1)

    def _linear_step(self, state: State, u: Tensor, dt: Tensor) -> State:
        own = State(state.x, self._parts(state)[2])
        return own if self.linear is None else self.linear.advance(own, u, dt)

    def _recur(self, state: State, u: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        seen = step_inputs(self, state.x, u, dt)
        reset, candidate, update = self.gates(torch.cat([seen, *self._parts(state)[:2]], 1)).chunk(
            3, 1
        )
        h = state.hidden[:, : self.sizes[0]]
        return seen, h.lerp((reset.sigmoid() * candidate).tanh(), update.sigmoid())

    def _prior(self, h: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.prior(h).chunk(2, 1)
        return mean, raw.sigmoid() + LEAST_DEVIATION

    def _posterior(
        self, h: Tensor, prior: tuple[Tensor, Tensor], expected: Tensor, measured: Tensor
    ) -> tuple[Tensor, Tensor]:
        travel = self.facts.get("step", 1.0) * self.scales.rate / self.scales.spread
        surprise = self.scales.error(expected.detach(), measured) / (self.left * travel).clamp(
            min=1e-9
        )
        surprise = 3 * (surprise / 3).tanh()
        shift, narrowing = self.posterior(torch.cat([h, surprise], 1)).chunk(2, 1)
        return prior[0] + shift, 2 * prior[1] * narrowing.sigmoid()

    def _decode(self, x: Tensor, seen: Tensor, h: Tensor, s: Tensor, dt: Tensor) -> Tensor:
        slope = self.direct(seen) + self.left * self.decoder(torch.cat([seen, h, s], 1))
        return self.geometry.turned(x, x + dt[:, None] * self.scales.rate * slope, dt[:, None])


def _balanced(posterior: tuple[Tensor, Tensor], prior: tuple[Tensor, Tensor]) -> Tensor:
    """KL(posterior, prior), (batch,)."""

    def shared(values: Tensor, share: float) -> Tensor:
        return values.detach().lerp(values, 2 * share)

    mean, deviation = (shared(part, 1 - PRIOR_SHARE) for part in posterior)
    prior_mean, prior_deviation = (shared(part, PRIOR_SHARE) for part in prior)
    ratio, distance = deviation / prior_deviation, (mean - prior_mean) / prior_deviation
    return (0.5 * (ratio.square() + distance.square() - 1) - ratio.log()).sum(1)
