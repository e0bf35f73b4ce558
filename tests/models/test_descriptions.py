"""On generated descriptions, `diffsim` steps as MuJoCo does or names what it cannot simulate."""

import re
import tomllib
import warnings
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

import physzoo as pz
from physzoo.models.rigid import supported
from physzoo.models.rigid.declaration import system_from_mujoco
from physzoo.models.table import build

FLAGS = "contact limit constraint frictionloss gravity spring damper clampctrl actuation eulerdamp"
FLAGS += " refsafe filterparent warmstart"
# The word that a refusal must hold, and the change to a plain description that brings it about.
UNSUPPORTED = {
    "box 'floor'": ('type="plane" size="0 0 1"', 'type="box" size="9 9 .01"'),
    "cylinder": ('name="foot"', 'name="foot" type="cylinder"'),
    "condim 4": ('name="foot"', 'name="foot" condim="4"'),
    "gap": ('name="foot"', 'name="foot" margin=".02" gap=".01"'),
    "midpoint": ('name="foot"', 'name="foot" solimp=".8 .95 .01 .3 3"'),
    "implicit": ("<option", '<option integrator="implicit"'),
    "elliptic": ("<option", '<option cone="elliptic"'),
    "noslip": ("<option", '<option noslip_iterations="3"'),
    "Newton": ("<option", '<option solver="PGS"'),
    "iterations": ("<option", '<option iterations="1"'),
    "viscosity": ("<option", '<option viscosity=".1" wind="1 0 0"'),
    "override": ("<flag", '<flag override="enable"'),
    "gravcomp": ("<body ", '<body gravcomp="1" '),
    "mocap": ("</worldbody>", '<body mocap="true"/></worldbody>'),
    "actuatorfrcrange": ('name="z"', 'name="z" actuatorfrcrange="-1 1"'),
    "dyntype": ("<motor", '<general dyntype="filter"'),
    "gaintype": ("<motor", '<damper ctrlrange="0 1"'),
    "pairs": ("<end/>", '<contact><pair geom1="floor" geom2="foot"/></contact>'),
    "tendons": ("<end/>", '<tendon><fixed><joint joint="z" coef="1"/></fixed></tendon>'),
    "equality": ("<end/>", '<equality><joint joint1="z"/></equality>'),
}
PLAIN = """<mujoco><option><flag/></option><worldbody><geom name="floor" type="plane" size="0 0 1"/>
<body pos="0 0 .2"><joint name="z" type="slide"/><geom name="foot" size=".1 .1"/></body></worldbody>
<actuator><motor joint="z"/></actuator><end/></mujoco>"""


def generated(seed):
    random = np.random.default_rng(seed)

    def numbers(low, high, count=1):
        return " ".join(f"{n:.4f}" for n in random.uniform(low, high, count))

    def some(chance=0.3, **choices):
        return " ".join(f'{k}="{v}"' for k, v in choices.items() if random.random() < chance)

    def softness():
        direct = f"-{numbers(500, 3000)} -{numbers(20, 80)}"
        solref = random.choice([f"{numbers(0.002, 0.05)} {numbers(0.5, 1.5)}"] * 3 + [direct])
        return solref, f"{numbers(0.5, 0.9)} {numbers(0.9, 0.99)} {numbers(0.001, 0.05)}"

    def surface():
        solref, solimp = softness()
        laws = {"solref": solref, "solimp": solimp}
        return some(
            friction=numbers(0.2, 1.2),
            priority=random.integers(2),
            margin=numbers(0, 0.02),
            condim=random.choice([1, 3, 4], p=[0.6, 0.37, 0.03]),
            **laws,
        )

    def shape():
        kind = random.choice(["sphere", "capsule", "box"], p=[0.35, 0.45, 0.2])
        apart = some(0.9 if kind == "box" else 0.1, contype=4).replace('"4"', '"4" conaffinity="0"')
        place = f'pos="{numbers(-0.1, 0.1, 3)}" euler="{numbers(-90, 90, 3)}"'
        return f'<geom type="{kind}" size="{numbers(0.05, 0.12, 3)}" {place} {apart} {surface()}/>'

    def joint(name):
        kind, (solref, solimp) = random.choice(["hinge", "slide"]), softness()
        size = 15 if kind == "hinge" else 0.1
        options = some(
            damping=numbers(0, 3),
            stiffness=numbers(0, 30),
            springref=numbers(-size, size),
            ref=numbers(-size / 2, size / 2),
            frictionloss=numbers(0.1, 5),
            solreffriction=solref,
            range=f"-{size} {size}",
            margin=numbers(0, 0.02),
            solreflimit=solref,
            solimplimit=solimp,
        )
        axis = f'axis="{numbers(-1, 1, 3)}" pos="{numbers(-0.1, 0.1, 3)}"'
        return f'<joint name="{name}" type="{kind}" armature=".01" {axis} {options}/>'

    def motor(name):
        kind = random.choice(["motor", 'position kp="9" kv="2"', 'velocity kv="3"'])
        options = some(gear=numbers(-3, 3), ctrlrange="-.5 1", forcerange="-2 3", group=1)
        return f'<{kind} joint="{name}" {options}/>'

    def body(name, inside=""):
        joints = joint(name) + (joint(name + "2") if random.random() < 0.4 else "")
        place = f"{numbers(-0.15, 0.15, 2)} {numbers(0, 0.15)}"
        return f'<body name="{name}" pos="{place}">{joints}{shape()}{inside}</body>'

    integrator = random.choice(
        ["Euler", "RK4", "implicitfast", "implicit"], p=[0.4, 0.2, 0.35, 0.05]
    )
    options = some(impratio=numbers(1, 5), actuatorgroupdisable=1, gravity=numbers(-9, 9, 3))
    flags = some(0.08, **dict.fromkeys(FLAGS.split(), "disable"))
    bodies = (
        body("a", body("b", body("c")))
        if random.random() < 0.5
        else body("a", body("b")) + body("c")
    )
    excluded = random.choice(
        ["", "", '<exclude body1="world" body2="a"/>', '<exclude body1="c" body2="a"/>']
    )
    tilt = numbers(-40, 40, 3)
    floor = f'<geom type="plane" size="0 0 1" euler="{tilt}" conaffinity="5" {surface()}/>'
    post = f'<geom size=".1" pos="{numbers(-0.2, 0.2, 3)}"/>' * (random.random() < 0.3)
    return f"""<mujoco><option timestep=".004" integrator="{integrator}" tolerance="1e-12"
    {options}><flag {flags}/></option><worldbody>{floor}{post}{bodies}</worldbody>
    <contact>{excluded}</contact><actuator>{motor("a")}{motor("c")}</actuator></mujoco>"""


def misses(text, model, states=24):
    """The error of one step from random states, as a share of the change; and the constraints."""
    reference, random = mujoco.MjModel.from_xml_string(text), np.random.default_rng(0)
    data, rows = mujoco.MjData(reference), []
    for _ in range(states):
        mujoco.mj_resetData(reference, data)
        data.qpos[:] += 0.15 * random.normal(size=reference.nq)
        data.qvel[:] = random.choice([0.02, 1]) * random.normal(size=reference.nv)
        data.ctrl[:] = random.normal(size=reference.nu)
        before = np.r_[data.qpos, data.qvel]
        mujoco.mj_step(reference, data)
        rows.append((before, data.ctrl.copy(), np.r_[data.qpos, data.qvel], data.nefc))
    before, u, after, constraints = (torch.tensor(np.array(part)) for part in zip(*rows))
    with torch.no_grad():
        x = model.step(model.initial(before), u, reference.opt.timestep).x
    return ((x - after).norm(dim=1) / (after - before).norm(dim=1)).numpy(), constraints.numpy()


def built(text, **options):
    system = system_from_mujoco(mujoco.MjModel.from_xml_string(text))
    return build("diffsim", system, mjcf=text, **options)


def test_generated_descriptions_agree_or_are_refused():
    accepted, constrained = [], []
    for seed in range(60):
        try:
            model = built(text := generated(seed), contacts=True)
        except pz.PhyszooError as refusal:
            assert re.search("integrator implicit|condim 4|against box", str(refusal)), seed
            continue
        errors, constraints = misses(text, model)
        assert errors.max() < 1e-5, seed
        accepted.append(seed)
        constrained.append(np.mean(constraints > 0))
    assert len(accepted) > 40 and np.mean(constrained) > 0.6


@pytest.mark.parametrize("word", UNSUPPORTED)
def test_what_is_not_simulated_is_refused_by_name(word):
    text = PLAIN.replace(*UNSUPPORTED[word]).replace("<end/>", "")
    with pytest.raises(pz.PhyszooError, match=word):
        built(text, contacts=True)


def test_a_field_that_is_not_listed_is_refused_once_it_is_used(monkeypatch):
    monkeypatch.setitem(supported.FIELDS, "dof", supported.FIELDS["dof"].replace("armature", ""))
    text = PLAIN.replace("<end/>", "")
    built(text, contacts=True)
    with pytest.raises(pz.PhyszooError, match="dof_armature"):
        built(text.replace('name="z"', 'name="z" armature="1"'), contacts=True)


def test_contacts_act_unless_they_are_turned_off_or_cannot(tmp_path):
    text = PLAIN.replace("<end/>", "")
    with warnings.catch_warnings(action="error"):
        built(text).save(tmp_path)
        assert misses(text, pz.load(tmp_path))[0].max() < 1e-6
        assert not built(text, contacts=False).has_stops
        assert not built(text.replace("<flag", '<flag contact="disable"')).has_stops
    with pytest.warns(pz.FitWarning, match="leaves out the contacts.*elliptic"):
        built(text.replace("<option", '<option cone="elliptic"'))


@pytest.mark.parametrize("name", ["rig.xml", "RIG.XML", "rig.mjcf"])
def test_a_description_is_read_under_any_ending(name, tmp_path):
    (tmp_path / name).write_text(text := PLAIN.replace("<end/>", ""), encoding="utf-8-sig")
    assert pz.read_system(tmp_path / name) == pz.read_system(text)


def test_dry_friction_holds_without_contacts_and_is_saved(tmp_path):
    text = PLAIN.replace("<end/>", "").replace('name="z"', 'name="z" frictionloss="60"')
    built(text := text.replace("<flag", '<flag contact="disable"')).save(tmp_path)
    model = pz.load(tmp_path)
    assert misses(text, model)[0].max() < 1e-6 and not model.has_stops


def test_inputs_find_their_actuators_by_name():
    motors = '<motor name="weak" joint="z"/><motor name="strong" joint="z" gear="9"/>'
    text = PLAIN.replace("<end/>", "").replace('<motor joint="z"/>', motors)
    model = built(text, contacts=False)
    system = pz.System(model.system.state, model.system.inputs[::-1])
    swapped, x = build("diffsim", system, mjcf=text, contacts=False), model.tensor([[0, 0]])
    u = model.tensor([[1, 2]])
    assert model.derivative(x, u).equal(swapped.derivative(x, u.flip(1)))


def test_the_cheetahs_recipe_is_accepted_and_agrees():
    recipe = Path(__file__).parents[2] / "training/agents/dmc-cheetah-diffsim.toml"
    options = tomllib.loads(recipe.read_text(encoding="utf-8"))["options"]
    text = options.pop("mjcf")
    assert misses(text, built(text, **options))[0].max() < 1e-4
