"""Plants for MPC, simulated apart from physzoo: their logs, and closed loops around them."""

import numpy as np

import physzoo as pz


class Simulated:
    """A subclass has `system`, `dt`, `start`, `rates` and `measured`. `lag` counts steps."""

    lag, load = 0, 0.0

    def __init__(self, seed=0, start=None):
        self.random, self.x = np.random.default_rng(seed), np.array(start or self.start, float)
        self.pending = [np.zeros(len(self.system.inputs))] * self.lag

    def step(self, u):
        self.pending.append(np.clip(u, *self.system.input_bounds))
        u, h = self.pending.pop(0), self.dt / 2
        for _ in range(2):
            a = self.rates(self.x, u)
            b = self.rates(self.x + h / 2 * a, u)
            c = self.rates(self.x + h / 2 * b, u)
            self.x = self.x + h / 6 * (a + 2 * b + 2 * c + self.rates(self.x + h * c, u))

    def driven(self, law, steps):
        """The true states, the measured rows and the inputs, under `law(step, row)`."""
        rows = []
        for k in range(steps):
            row = self.measured()
            rows.append((self.x, row, u := np.array(law(k, row), float)))
            self.step(u)
        return [np.array(part) for part in zip(*rows)]

    @classmethod
    def logs(cls, seed, runs, steps):
        plants = [cls(100 * seed + run) for run in range(runs)]
        _, x, u = zip(*(plant.driven(plant.excitation(steps), steps) for plant in plants))
        return pz.Trajectories(cls.system, [cls.dt * np.arange(steps)] * runs, list(x), list(u))

    def excitation(self, steps):
        held = self.random.uniform(*self.system.input_bounds, (steps, len(self.system.inputs)))
        return lambda k, row: held[k // self.hold]


class Pendulum(Simulated):
    """Only its angle is measured, with noise."""

    system = pz.System([pz.Angle("q"), pz.Velocity("w", of="q")], [pz.Input("tau", limits=(-6, 6))])
    dt, hold, start = 0.02, 12, (0.0, 0.0)

    def rates(self, x, u):
        return np.array([x[1], -7 * np.sin(x[0]) - 0.4 * x[1] + 2 * (u[0] + self.load)])

    def measured(self):
        return np.array([self.x[0] + 0.002 * self.random.normal(), np.nan])

    def excitation(self, steps):
        law = super().excitation(steps)
        return lambda k, row: 0.6 * law(k, row)


class Heater(Simulated):
    """An element warms a sensor, in a room at 21 °C. The power acts 20 s late."""

    system = pz.System([], [pz.Input("power", limits=(0, 100))], outputs=[pz.Output("T")])
    dt, hold, lag, start = 2.0, 40, 10, (21.0, 21.0)

    def rates(self, x, u):
        lost = (x[0] - 21) / 150 + 2e-11 * ((x[0] + 273) ** 4 - 294**4)
        return np.array([0.006 * (u[0] + self.load) - lost, (x[0] - x[1]) / 25])

    def measured(self):
        return self.x[1:] + 0.05 * self.random.normal(size=1)


class Quadrotor(Simulated):
    """Thrusts are in units of a quarter of its weight."""

    system = pz.System(
        [
            *map(pz.Position, "xyz"),
            pz.Quaternion("o"),
            *(pz.Velocity(f"v{axis}", of=axis) for axis in "xyz"),
            pz.AngularVelocity("w", of="o"),
        ],
        [pz.Input(f"m{i}", limits=(0, 2)) for i in range(4)],
    )
    dt, start = 0.02, (0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0)
    MIXER = np.array([[-20, 20, 20, -20], [-20, 20, -20, 20], [3, 3, -3, -3]])
    INERTIA = np.array([1, 1, 1.8])

    def rates(self, x, u):
        (s, a, b, c), v, w = x[3:7] / np.linalg.norm(x[3:7]), x[7:10], x[10:]
        up = np.array([2 * (a * c + s * b), 2 * (b * c - s * a), 1 - 2 * (a * a + b * b)])
        turn = np.array([[-a, -b, -c], [s, -c, b], [c, s, -a], [-b, a, s]]) @ w / 2
        spin = self.MIXER @ u - np.cross(w, self.INERTIA * w) / self.INERTIA - 0.2 * w
        return np.r_[v, turn, 9.81 * (up * u.mean() - [0, 0, 1]) - 0.2 * v, spin]

    def measured(self):
        return np.r_[self.x[:3], self.x[3:7] / np.linalg.norm(self.x[3:7]), self.x[7:]]

    def excitation(self, steps):
        """A pilot keeps it near its start, through gusts on the motors."""
        gusts = self.random.uniform(-0.3, 0.3, (steps, 4))

        def law(k, x):
            lean = np.clip(-0.1 * x[:2] - 0.15 * x[7:9], -0.4, 0.4)
            turn = 30 * (np.r_[-lean[1], lean[0], 0] - 2 * x[4:7]) - 8 * x[10:]
            lift = 1 - 0.2 * x[2] - 0.2 * x[9]
            return np.clip(lift + np.linalg.pinv(self.MIXER) @ turn + gusts[k // 8], 0, 2)

        return law


class CartPole(Simulated):
    """The task `cartpole`, whose learned model is `cartpole-lnn`. Angle 0 is up."""

    system = pz.System(
        [
            pz.Position("cart"),
            pz.Angle("pole1"),
            pz.Velocity("cart_rate", of="cart"),
            pz.Velocity("pole1_rate", of="pole1"),
        ],
        [pz.Input("cart_drive", limits=(-1, 1))],
    )
    dt, start = 0.02, (0.0, 0.3, 0.0, 0.0)

    def rates(self, x, u):
        sine, cosine = np.sin(x[1]), np.cos(x[1])
        mass = [[1.1, 0.05 * cosine], [0.05 * cosine, 0.1 / 3]]
        forces = [10 * (u[0] + self.load) + 0.05 * sine * x[3] ** 2, 0.49 * sine]
        return np.r_[x[2:], np.linalg.solve(mass, forces)]

    def measured(self):
        return self.x.copy()
