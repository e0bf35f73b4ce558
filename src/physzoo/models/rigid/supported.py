"""What `diffsim` takes from a compiled MuJoCo model. Anything else is refused by name.

Every option, flag and field of a body, joint, shape or actuator is either listed here, or must have
the value that it has in a plain model. So what a later MuJoCo adds is refused once it is used.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError

MAX_BODIES = 64
PLAIN = """<mujoco><worldbody><body><joint name="a"/><geom size="1"/></body></worldbody>
<actuator><motor joint="a"/></actuator></mujoco>"""

# Fields that are read, follow from those that are, or cannot move anything.
FIELDS = {
    "body": "pos quat ipos iquat mass inertia subtreemass invweight0 sameframe simple contype "
    "conaffinity margin",
    "jnt": "type pos axis stiffness limited range margin solref solimp actfrcrange actgravcomp",
    "dof": "armature damping frictionloss solref solimp invweight0 M0 length",
    "actuator": "trntype biastype gainprm biasprm dynprm gear ctrllimited ctrlrange forcelimited "
    "forcerange actrange actearly acc0 length0 lengthrange cranklength ctrlspec",
    "geom": "type size pos quat contype conaffinity condim priority friction solmix solref solimp "
    "margin gap aabb rbound sameframe rgba castshadow fluid",
}
BOOKKEEPING = ("adr", "num", "id", "user", "group")  # the ends of such fields' names
OPTIONS = (
    "timestep gravity integrator disableactuator disableflags enableflags jacobian magnetic wind"
)
OPTIONS += " apirate sleep_tolerance noslip_tolerance ccd_iterations ccd_tolerance"
OPTIONS += " sdf_initpoints sdf_iterations o_friction o_margin o_solimp o_solref"
SOLVER_OPTIONS = "impratio solmix fricmix iterations ls_iterations ls_tolerance tolerance cone"
SOLVER_OPTIONS += " solver noslip_iterations"  # these are checked only where constraints act
FLAGS = {
    "disable": "CONSTRAINT EQUALITY FRICTIONLOSS LIMIT CONTACT SPRING DAMPER GRAVITY CLAMPCTRL "
    "WARMSTART FILTERPARENT ACTUATION REFSAFE SENSOR MIDPHASE EULERDAMP AUTORESET NATIVECCD "
    "ISLAND MULTICCD",
    "enable": "ENERGY FWDINV INVDISCRETE MULTICCD",
}
INTEGRATORS = ("EULER", "RK4", "IMPLICITFAST")
FEWEST_ITERATIONS, LOOSEST_TOLERANCE = 10, 1e-6  # of a solver that is meant to converge
WORDS = {
    "body_gravcomp": "gravity compensation (gravcomp)",
    "jnt_actfrclimited": "limits on a joint's total actuator force (actuatorfrcrange)",
    "actuator_dyntype": "actuators other than motors and servos (dyntype)",
    "actuator_gaintype": "actuators other than motors and servos (gaintype)",
    "density": "fluid forces (density)",
    "viscosity": "fluid forces (viscosity)",
}


def refuse_unsupported(model: Any) -> None:
    """Check all that can change the motion of a `mujoco.MjModel` while nothing touches."""
    import mujoco

    joints = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)
    method = integrator(model)
    found = {
        "free or ball joints": not np.isin(model.jnt_type, joints).all(),
        "tendons": model.ntendon,
        "equality constraints": model.neq and is_on(model, "EQUALITY", "CONSTRAINT"),
        "flexes": model.nflex,
        "plugins": model.nplugin,
        "mocap bodies": model.nmocap,
        "actuators other than motors and servos on joints": (model.actuator_biastype > 1).any()
        or (model.actuator_trntype > 1).any()
        or len(model.actuator_gear) != model.nu,
        f"the integrator {method.lower()} (use Euler, RK4 or implicitfast)": method
        not in INTEGRATORS,
        f"more than {MAX_BODIES} bodies": model.nbody > MAX_BODIES + 1,
    }
    names = [name for name, present in found.items() if present]
    names += _unusual_fields(model, "body", "jnt", "dof", "actuator") + _unusual_flags(model)
    for name in _attributes(model.opt):
        is_listed = name in f"{OPTIONS} {SOLVER_OPTIONS}".split()
        if not (is_listed or np.array_equal(getattr(model.opt, name), getattr(_plain().opt, name))):
            names.append(WORDS.get(name, f"the option {name}"))
    refuse(names)


def refuse_unsupported_solver(model: Any, shapes: list[int]) -> None:
    """Check what matters once there are limits, dry friction, or `shapes` that can touch."""
    options, plain = model.opt, _plain().opt
    found = {
        "an elliptic friction cone": len(shapes) and options.cone != plain.cone,
        "a solver other than Newton": options.solver != plain.solver,
        "noslip_iterations": options.noslip_iterations,
        "a solver that stops early (iterations, ls_iterations or tolerance)": (
            min(options.iterations, options.ls_iterations) < FEWEST_ITERATIONS
            or options.tolerance > LOOSEST_TOLERANCE
        ),
    }
    names = [name for name, present in found.items() if present]
    refuse(names + _unusual_fields(model, "geom", rows=shapes))


def refuse(names: list[str], remedy: str = "Remove that, or use the family mujoco.") -> None:
    if names:
        raise PhyszooError(
            f"diffsim would not move as MuJoCo does: this MJCF has {' and '.join(names)}. {remedy}"
        )


def integrator(model: Any) -> str:
    import mujoco

    return mujoco.mjtIntegrator(model.opt.integrator).name.removeprefix("mjINT_")


def is_on(model: Any, *flags: str) -> bool:
    """Whether none of these `mjtDisableBit` flags is set."""
    import mujoco

    bits = (int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag}")) for flag in flags)
    return not any(model.opt.disableflags & bit for bit in bits)


def _unusual_fields(model: Any, *kinds: str, rows: list[int] | slice = slice(None)) -> list[str]:
    names = []
    for name in _attributes(model):
        kind, _, field = name.partition("_")
        if kind not in kinds or field in FIELDS[kind].split() or field.endswith(BOOKKEEPING):
            continue
        values, usual = getattr(model, name)[rows], getattr(_plain(), name)[-1:]
        if values.size and (values.shape[1:] != usual.shape[1:] or (values != usual).any()):
            names.append(WORDS.get(name, name))
    return names


def _unusual_flags(model: Any) -> list[str]:
    import mujoco

    names = []
    for kind, bits in (("disable", mujoco.mjtDisableBit), ("enable", mujoco.mjtEnableBit)):
        for name, bit in bits.__members__.items():
            flag = name.partition("_")[2]
            is_set = flag and getattr(model.opt, f"{kind}flags") & int(bit)
            if is_set and flag not in FLAGS[kind].split():
                names.append(f'the flag {flag.lower()}="{kind}"')
    return names


def _attributes(holder: Any) -> Iterable[str]:
    kind = type(holder)
    return (
        name for name in dir(kind) if isinstance(getattr(kind, name), property) and name[0] != "_"
    )


@cache
def _plain() -> Any:
    import mujoco

    return mujoco.MjModel.from_xml_string(PLAIN)
