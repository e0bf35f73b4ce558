"""Joints and readings from pictures alone."""

import numpy as np
import pytest
import torch
from cameras import picture
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

import physzoo as pz
from physzoo.perception.fitting import fit_camera
from physzoo.perception.joints import explanations
from physzoo.perception.pictures import Pictures
from physzoo.perception.stabilisation import stabilise
from physzoo.runtime import seeded


def wrapped(angles):
    return np.angle(np.exp(1j * angles))


def test_an_arm_gives_its_joint_angles_and_a_target_that_stays():
    random = np.random.default_rng(0)

    def run():
        q = random.uniform([-3, -2], [3, 2]) + np.linspace(0, 1, 20)[:, None] * [2, 0.5]
        target, links = random.uniform(-0.7, 0.7, 2), q.cumsum(1)
        ends = 0.42 * np.stack([np.sin(links), -np.cos(links)], 2).cumsum(1)
        return q, target, np.array([picture([(0, 0), *own], discs=[target]) for own in ends])

    with seeded(0):
        camera, is_same = fit_camera([run()[2] for _ in range(30)])
    assert not is_same and not camera.notes
    assert [type(c) for c in camera.coordinates] == [pz.Angle, pz.Angle, pz.Scalar, pz.Scalar]
    assert [c.name for c in camera.velocities] == ["w1", "w2"]
    angles, targets, frames = zip(*(run() for _ in range(8)))
    readings = np.array([camera.read(own) for own in frames])
    assert np.nanmedian(abs(wrapped(readings[..., :2] - angles))) < 0.04
    assert np.isnan(readings).mean() < 0.05
    places = np.c_[readings[:, 0, 2:], np.ones(8)]
    assert abs(places @ np.linalg.lstsq(places, np.array(targets))[0] - targets).max() < 0.02
    drawn = camera.drawn(readings[0, :5]).astype(float)
    assert abs(drawn - frames[0][:5]).mean() < 0.6 * abs(drawn - frames[1][:5]).mean()
    assert np.isnan(camera.read(picture([(0, 0)])[None])).all()  # the machine is gone


@given(st.integers(0, 1000))
def test_a_cart_and_its_pole_are_a_slide_and_a_hinge(seed):
    random = np.random.default_rng(seed)
    x, q = random.uniform(-3, 3, (2, 60))
    points = x[:, None] + np.array([0, 0, 1, 2]) * np.exp(1j * q)[:, None] + [-0.3, 0.3, 0, 0]
    tracks = np.stack([points.real, points.imag], 2) + random.normal(0, 0.01, (60, 4, 2))
    found = explanations(tracks, np.ones(4), np.zeros(60))
    directions, positions = next(joints for joints in found if np.hstack(joints).shape[1] == 2)
    assert abs(np.exp(1j * (directions[:, 0] - q)).mean()) > 0.999
    assert (positions[:, 0] - x).std() < 0.02


@pytest.mark.parametrize(
    "shape", [(20, 30, 3), (3, 20, 30), (20, 30, 4), (2, 20, 30, 3), (9, 20, 30), (120, 180, 3)]
)
@pytest.mark.parametrize("white", [255, 1])
def test_each_layout_of_a_picture_gives_the_same_frame(shape, white):
    pictures = Pictures.of(spaces.Box(0, white, shape, np.uint8 if white > 1 else np.float32))
    size = (60, 90, 3) if 180 in shape else (20, 30, 3)
    frame = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    np.testing.assert_array_equal(pictures.frame(pictures.picture(frame)), frame)


def test_the_last_of_a_stack_counts_and_grey_becomes_colour():
    stack = np.arange(4, dtype=np.uint8)[:, None, None] * np.ones((4, 20, 30), np.uint8)
    np.testing.assert_array_equal(Pictures(stack.shape).frame(stack), np.full((20, 30, 3), 3))
    first = np.arange(3, dtype=np.uint8)[:, None, None] * np.ones((3, 20, 30), np.uint8)
    assert Pictures(first.shape).frame(first)[0, 0].tolist() == [0, 1, 2]
    assert Pictures.of(spaces.Box(-5, 5, (32, 32))) is None
    with pytest.raises(pz.PhyszooError, match="shaped"):
        Pictures(stack.shape).frame(first)
    with pytest.raises(pz.PhyszooError, match="limit of 4096"):
        Pictures((5000, 100, 3))


def test_shaking_is_taken_out_and_a_steady_clip_is_left_alone():
    random = np.random.default_rng(0)
    scene = gaussian_filter(random.normal(size=(160, 200, 3)), (3, 3, 0))
    scene = Image.fromarray((128 + 600 * scene).clip(0, 255).astype(np.uint8))
    shakes = [(0, 0, 0), *random.uniform(-1, 1, (9, 3)) * [4, 4, 1]]
    moved = (scene.rotate(a, Image.Resampling.BICUBIC, translate=(x, y)) for x, y, a in shakes)
    frames = np.array([np.array(image)[16:-16, 16:-16] for image in moved])
    before = abs(frames - frames[:1].astype(float)).mean()
    stabilise(frames, frames[0])
    assert abs(frames - frames[:1].astype(float)).mean() < 0.15 * before
    steady = np.array([picture([(0, 0), (x, -0.7)], 96) for x in np.linspace(-0.5, 0.5, 9)])
    stabilise(same := steady.copy(), steady[0])
    np.testing.assert_array_equal(same, steady)


def test_pictures_that_all_differ_are_refused():
    scenes = torch.rand(30, 3, 4, 4, generator=torch.Generator().manual_seed(0)) > 0.5
    frames = 255 * scenes.byte().repeat_interleave(8, 2).repeat_interleave(8, 3).permute(0, 2, 3, 1)
    with pytest.raises(pz.PhyszooError, match="must stand still"):
        fit_camera([frames.numpy()])


def test_what_is_no_mechanism_is_said_to_be_unexplained():
    random = np.random.default_rng(0)
    frames = [picture(random.uniform(-0.8, 0.8, (6, 2)), 32) for _ in range(100)]
    with seeded(0):
        [note] = fit_camera([np.array(frames)])[0].notes
    assert "explain only" in note
