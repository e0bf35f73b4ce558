"""The seven pole tasks, as MuJoCo models made from one description.

They follow Ramesh and Ravindran, "Physics-Informed Model-Based Reinforcement Learning" (2023):
no friction, contacts or limits. Angle 0 is up, and each later angle is relative to its parent.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PoleTask:
    gears: tuple[float, ...]  # the largest force or torque at each joint; 0 where it is passive
    dt: float = 0.01
    cart: bool = False
    gravity: float = 9.8
    bob: bool = False  # a unit mass at the tip, in place of a uniform rod of mass 0.1

    def mjcf(self) -> str:
        inertial = (
            '<inertial pos="0 0 1" mass="1" diaginertia="1e-12 1e-12 1e-12"/>'
            if self.bob
            else f'<inertial pos="0 0 .5" mass=".1" diaginertia="{0.1 / 12} {0.1 / 12} 1e-9"/>'
        )
        links = [f"pole{i + 1}" for i in range(len(self.gears) - self.cart)]
        bodies = ""
        for name in reversed(links):
            bodies = (
                f'<body pos="0 0 {int(name != "pole1")}"><joint name="{name}" axis="0 1 0"/>'
                f'{inertial}<geom type="capsule" fromto="0 0 0 0 0 1" size=".04"/>{bodies}</body>'
            )
        if self.cart:
            bodies = (
                '<geom type="capsule" fromto="-2 0 0 2 0 0" size=".01"/>'
                '<body><joint name="cart" type="slide" axis="1 0 0"/>'
                f'<geom type="box" size=".2 .1 .1" mass="1"/>{bodies}</body>'
            )
        motors = "".join(
            f'<motor name="{joint}_drive" joint="{joint}" gear="{gear}" ctrlrange="-1 1"/>'
            for joint, gear in zip(["cart"] * self.cart + links, self.gears)
            if gear
        )
        return (
            f'<mujoco><option timestep="{self.dt}" integrator="RK4" gravity="0 0 {-self.gravity}">'
            '<flag contact="disable"/></option><default><joint armature="1e-6"/></default>'
            f"<worldbody>{bodies}</worldbody><actuator>{motors}</actuator></mujoco>"
        )


TASKS = {
    "reacher": PoleTask((0.1, 0.1), dt=0.02, gravity=0.0),
    "pendulum": PoleTask((2,), dt=0.02, bob=True),
    "cartpole": PoleTask((10, 0), cart=True),
    "cart2pole": PoleTask((10, 0, 0), cart=True),
    "acrobot": PoleTask((0, 1.75)),
    "cart3pole": PoleTask((10, 0, 0, 1), cart=True),
    "acro3bot": PoleTask((0.5, 0, 2)),
}
