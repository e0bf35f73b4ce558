"""`ude`: a universal differential equation.  x' = known(x, u; constants) + learned(x, u)

What is known holds exactly on every channel that is not among `learned`, and q' = v where the
system declares a velocity. The learned term is made small, so that a fit turns to it only for what
the constants cannot explain; where it could mimic a known term, narrow what it `reads`.
Rackauckas et al., "Universal Differential Equations for Scientific Machine Learning" (2020).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from physzoo.compile.functions import UserFunction
from physzoo.data.arrays import by_label
from physzoo.data.trajectories import Trajectories
from physzoo.dynamics.state import State
from physzoo.dynamics.stepper import Stepper
from physzoo.errors import PhyszooError, unknown
from physzoo.estimation.history import Histories
from physzoo.models.constants import Bounds, Constants, checked_bounds
from physzoo.models.flow import Flow
from physzoo.models.interface import Dynamics
from physzoo.models.known import check_field, checked_numbers, parsed, saved_form, values_by_name
from physzoo.models.layers import Network, refuse_domain
from physzoo.models.neural.gradient_matching import averages
from physzoo.models.neural.guesses import mended
from physzoo.system.kinematics import Kinematics
from physzoo.system.system import System

LEARNED_WEIGHT = 0.3  # of a usual rate, so that the known terms explain what they can
SIMULATED = 2000  # rows of each run
WINDOWS = 60  # in which the first guesses are tried


class UniversalODE(Flow, Constants):
    """`known` maps channels to the text of their derivatives. Or it is a torch function from x
    (batch, channels) and u (batch, inputs), and a dict of the constants if there are any, to x'.

    `constants` holds first guesses at numbers to fit within `bounds`, and `fixed` those to keep.
    `learned` names the channels that get a learned term, and `reads` what that term sees.
    `typical` gives a usual value of each channel that is never measured. The constants in
    `per_run` differ from run to run: `hidden` holds their offsets, which an estimator finds. With
    `discrete`, `known` gives each channel's next value.
    """

    family = "ude"

    def __init__(
        self,
        system: System,
        *,
        known: Mapping[str, Any] | Callable[..., Tensor] | None = None,
        constants: Mapping[str, float] | None = None,
        fixed: Mapping[str, float] | None = None,
        bounds: Bounds | None = None,
        learned: Sequence[str] | None = None,
        reads: Sequence[str] | None = None,
        typical: Mapping[str, float] | None = None,
        per_run: Sequence[str] = (),
        discrete: bool = False,
        width: int = 12,
        depth: int = 1,
        integrator: str = "auto",
        adjoint: bool = False,
    ) -> None:
        kinematics = Kinematics(system)
        discrete = discrete or (
            isinstance(known, Dynamics) and bool(known.config()["options"].get("discrete"))
        )
        names = system.names + system.input_names
        free = [system.names[i] for i in kinematics.learned]
        super().__init__(
            system,
            known=saved_form(known),
            constants=checked_numbers(constants, "constants"),
            fixed=checked_numbers(fixed, "fixed"),
            learned=_chosen(learned, free, system.names, "learned"),
            reads=_chosen(reads, names, names, "reads"),
            typical=checked_numbers(typical, "typical"),
            width=width,
            depth=depth,
            per_run=_chosen(per_run, (), list(checked_numbers(constants, "constants")), "per_run"),
            discrete=bool(discrete),
            integrator="map" if discrete else integrator,
            adjoint=adjoint,
        )
        refuse_domain(system, self.family)
        options, self.kinematics = self.options, kinematics
        numbers = [*options["constants"], *options["fixed"]]
        options["bounds"] = checked_bounds(bounds, options["constants"])
        self.declare(options["constants"], options["fixed"], options["bounds"], names)
        for name in options["typical"]:
            system.index(name)
        texts = {} if callable(options["known"]) else options["known"]
        self.expressions = {system.index(c): parsed(t, system, numbers) for c, t in texts.items()}
        used = {name for expression in self.expressions.values() for name in expression.names}
        for name in options["constants"]:
            if name not in used and not callable(options["known"]):
                raise PhyszooError(f"No known equation uses the constant {name!r}.")

        self.learned = [system.index(name) for name in options["learned"]]
        embedded = [*(system.names[i] for i in self.geometry.sources), *system.input_names]
        self.seen = [i for i, name in enumerate(embedded) if name in options["reads"]]
        self.network = None
        if self.learned:
            if not self.seen:
                raise PhyszooError("The learned term needs at least one channel in reads.")
            self.network = Network(len(self.seen), len(self.learned), width, depth)
        self.function = None
        if callable(options["known"]):
            if options["per_run"]:
                raise PhyszooError("per_run needs the known equations as text.")
            x, u = torch.ones(2, system.size), torch.ones(2, len(system.inputs))
            values = self.constant_values().detach()
            check_field(
                lambda x, u: self._called(x, u, values),
                x,
                u,
                "known(x, u), or known(x, u, constants),",
            )
            self.function = UserFunction(
                self._called, "known", [x, u, values], shared=True, sizes=self._sizes
            )

    @property
    def constants(self) -> dict[str, float]:
        """The fitted value of each learnable constant."""
        return dict(zip(self.options["constants"], self.constant_values().tolist()))

    def named_constants(self) -> dict[str, Tensor]:
        return dict(zip(self.options["constants"], self.constant_values().unbind()))

    @property
    def latent_states(self) -> int:
        return len(self.options["per_run"])

    def initial(self, x: Tensor) -> State:
        return State(super().initial(x).x, x.new_zeros(len(x), self.latent_states))

    def advance(
        self, state: State, u: Tensor, dt: Tensor, generator: torch.Generator | None = None
    ) -> State:
        u = torch.cat([u, state.hidden], 1) if self.latent_states else u
        return super().advance(state, u, dt, generator)

    def derivative(self, x: Tensor, u: Tensor) -> Tensor:
        """`u` may go on with the offsets of the constants that differ from run to run."""
        u, offsets = u[:, : len(self.system.inputs)], u[:, len(self.system.inputs) :]
        known = self._known(x, u, self.constant_values(), offsets)
        return known if self.network is None else known + self.learned_term(x, u)

    def _known(
        self, x: Tensor, u: Tensor, constants: Tensor, offsets: Tensor | None = None
    ) -> Tensor:
        step = self.facts.get("step", 1.0)
        if self.function is not None:
            found = self.function(x, u, constants)
            return (found - x) / step if self.options["discrete"] else found
        numbers = self.numbers(constants)
        for name, offset in zip(
            self.options["per_run"], () if offsets is None else offsets.unbind(1)
        ):
            numbers[name] = numbers[name] + self.starts[1, self._guessed.index(name)] * offset
        values, zero = values_by_name(self.system, x, u) | numbers, torch.zeros_like(x[:, 0])
        still = torch.zeros_like(x[:, self.kinematics.learned])
        parts = list(self.kinematics(x, still).unbind(1))
        for column, expression in self.expressions.items():
            found = zero + expression(values)
            parts[column] = (found - x[:, column]) / step if self.options["discrete"] else found
        return torch.stack(parts, 1)

    def learned_term(self, x: Any, u: Any = None) -> Any:
        """The learned part of x' alone, (batch, channels). Arrays give an array; no `u` means 0."""
        if not isinstance(x, Tensor):
            with torch.no_grad():
                x = self.tensor(by_label(x, self.system.names, "x"))
                u = u if u is None else by_label(u, self.system.input_names, "u")
                return self.learned_term(x, u).cpu().numpy()
        inputs = len(self.system.inputs)
        u = x.new_zeros(len(x), inputs) if u is None else self.tensor(u).reshape(len(x), inputs)
        term, scales = torch.zeros_like(x), self.scales
        if self.network is not None:
            slope = self.network(torch.cat([scales.state(x), scales.inputs(u)], 1)[:, self.seen])
            columns = x.new_tensor(self.learned, dtype=torch.long)
            term = term.index_copy(1, columns, slope * (LEARNED_WEIGHT * scales.rate[columns]))
        return term

    def adapt(self, data: Trajectories) -> None:
        super().adapt(data)
        scales = self.scales
        frequency = (scales.rate / scales.spread).max()
        scales.assume(self.system, self.options["typical"])
        unmeasured = torch.from_numpy(np.isnan(np.concatenate(data.x)).all(0)).to(
            scales.rate.device
        )
        unscaled = unmeasured & (scales.rate == 0)
        scales.rate.copy_(torch.where(unscaled, frequency * scales.spread, scales.rate))
        if len(self.offsets) and not unscaled.any():
            self._mend_guesses(data)
        untold = [
            i
            for i in unscaled.nonzero()[:, 0].tolist()
            if self.system.names[i] not in self.options["typical"]
        ]
        if untold := [column for column in untold if column in self.expressions or self.function]:
            self._scale_by_simulation(data, untold)
            scales.rate[untold] = frequency * scales.spread[untold]

    @torch.no_grad()
    def _scale_by_simulation(self, data: Trajectories, columns: list[int]) -> None:
        """Take the sizes of unmeasured channels from what the first guesses make of them."""
        runs = [run.rows(0, SIMULATED) for run in list(data)[:16]]
        histories, scales = Histories(self, runs), self.scales
        for _ in range(2):  # the second time, they start from their usual values
            z = histories.followed(Stepper(self))
            values = torch.cat([own[: last + 1, columns] for own, last in zip(z, histories.last)])
            center, spread = values.mean(0), values.std(0)
            is_sound = (
                spread.isfinite()
                & (spread > 1e-6 * center.abs())
                & (values[len(values) // 2 :].std(0) < 10 * values[: len(values) // 2].std(0))
            )
            scales.center[columns] = torch.where(is_sound, center, scales.center[columns])
            scales.spread[columns] = torch.where(is_sound, spread, scales.spread[columns])

    @torch.no_grad()
    def _mend_guesses(self, data: Trajectories) -> None:
        """Match the known terms to the measured rates, and start from there if that is far off."""
        x, u, _, shares, rates = map(
            self.tensor,
            averages(self, data, WINDOWS, self.lateness if self.options["discrete"] else 0.5),
        )
        guesses, units = self.constant_values().cpu().numpy(), self.scales.rate.clamp(min=1e-300)
        if len(rates) < len(guesses):
            return
        # An equation that no constant enters would only hide what the constants do to the others.
        columns = [c for c, e in self.expressions.items() if set(e.names) & {*self.constants}]
        columns = columns or self.kinematics.learned

        def residuals(values: np.ndarray) -> np.ndarray:
            slopes = self._known(x.flatten(0, 1), u.flatten(0, 1), self.tensor(values))
            missed = (shares[..., None] * slopes.view_as(x)).sum(1) - rates
            return (missed / units)[:, columns].flatten().cpu().numpy()

        found, (low, high) = mended(residuals, guesses), np.transpose(self._ranges)
        if found and ((low <= found[0]) & (found[0] <= high)).all():
            self.starts.copy_(self.tensor(np.stack(found)))

    def _called(self, x: Tensor, u: Tensor, constants: Tensor) -> Tensor:
        function, numbers = self.options["known"], self.numbers(constants)
        return function(x, u, numbers) if numbers else function(x, u)

    def _sizes(self) -> list[Tensor]:
        return [self.scales.spread, self.scales.input_spread, self.starts[1]]


def _chosen(
    given: Sequence[str] | None, default: Sequence[str], allowed: Sequence[str], option: str
) -> list[str]:
    names = default if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence):
        raise PhyszooError(f"{option} must be a list of channel names, not {given!r}.")
    for name in names:
        if name not in allowed:
            raise unknown(f"channel in {option}:", name, allowed)
    return list(dict.fromkeys(names))
