"""Learns a `Camera` from frames alone.

Blobs first follow free keypoints. Their tracks show the joints. Then they move by those joints
alone, and the network learns to find the pose at which they explain the pixels best.
"""

import copy
from collections.abc import Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from physzoo.numerics.matrices import array
from physzoo.perception.blobs import BLOBS, Blobs
from physzoo.perception.camera import CHUNK, Camera
from physzoo.perception.foreground import Cloud, Foreground
from physzoo.perception.joints import explanations, turns_in_runs, within_runs
from physzoo.perception.keypoints import KEYPOINTS, Keypoints
from physzoo.perception.refinement import UPDATES, adjust, descend, mean_misfit, read_out, train

FRAMES = 1500  # that are learned from
RATES = (0.02, 0.01)  # of the blobs and of the network
BLUR = 0.5  # units, at first: blobs must feel pixels from afar
FEW = 0.05  # the price of each keypoint that a blob leans on
CLEAR = 0.8  # the share of the frames, the best explained, in which joints are sought
JOINT, FREEDOM = 0.12, 2.0  # the price of a joint in log-likelihood: of each pixel, and of a frame
FINALISTS, CLOSE = 3, 0.05  # sets of joints that are trained on; how far behind they may be
VAGUE, WRONG = 8.0, 1.5  # times the usual variance, and beyond the usual misfit: not a reading
STILL = 0.25  # pixels: a position that moves less within runs is settled, as a target is


@torch.no_grad()
def fit_camera(
    runs: Sequence[np.ndarray], old: Camera | None = None, progress: bool = False
) -> tuple[Camera, bool]:
    """`runs` are frames (T, height, width, 3). A copy of an `old` camera is trained on, and kept
    unless a new one explains the frames better. Also return whether readings mean what they did."""
    frames, origins = _sampled(runs)
    foreground = Foreground.of(frames[:: -(-len(frames) // 400)])
    cloud = Cloud(*map(torch.cat, zip(*map(foreground, frames.split(CHUNK)))))
    with tqdm(desc="finding the joints", total=2, disable=not progress, leave=False) as bar:
        cameras, costs = _candidates(foreground, cloud, origins), []
        bar.update()
        if own := copy.deepcopy(old):
            own.foreground, own.blobs.unit = foreground, foreground.unit
            cameras.append(own)
        for camera in cameras:
            adjust(camera.requires_grad_(), cloud)
            train(camera, cloud)
            costs.append(_cost(camera, cloud, origins) - CLOSE * (camera is own))
    camera = cameras[int(np.argmin(costs))].requires_grad_(False)
    _calibrate(camera, cloud, origins)
    some = frames[:: -(-len(frames) // CHUNK)]
    drawn = torch.from_numpy(camera.drawn(array(camera(some))))
    camera.explained = float(foreground.explained(some, drawn).median())
    if camera is not own or old is None:
        return camera, False
    return camera, camera.settled == old.settled and camera.chain.equal(old.chain)


def _sampled(runs: Sequence[np.ndarray]) -> tuple[Tensor, np.ndarray]:
    """As many frames of each run, since a long one mostly rests; and the run of each."""
    share = -(-FRAMES // len(runs))
    picked = [run[np.unique(np.linspace(0, len(run) - 1, share).astype(int))] for run in runs]
    origins = np.repeat(np.arange(len(runs)), list(map(len, picked)))
    return torch.from_numpy(np.concatenate(picked)), origins


def _tracked(foreground: Foreground, cloud: Cloud) -> tuple[Keypoints, Blobs, Tensor, Tensor]:
    """Train blobs that follow free keypoints. Also return the places of both in each frame."""
    network, blobs = Keypoints(), Blobs(foreground.unit)
    blobs.colours.add_((cloud.weights[..., None] * cloud.colours).sum((0, 1)) / cloud.weights.sum())
    leaning = torch.eye(KEYPOINTS)[torch.arange(BLOBS) % KEYPOINTS]
    leaning = nn.Parameter(leaning.lerp((2 * torch.randn_like(leaning)).softmax(1), 0.3))
    offsets = nn.Parameter(torch.zeros(BLOBS, 2))

    def mixture() -> Tensor:
        return leaning - leaning.mean(1, keepdim=True) + 1 / KEYPOINTS

    def loss(rows: Tensor, blur: float) -> Tensor:
        batch = cloud.pick(rows)
        centres = mixture() @ network(batch, foreground.hub) + offsets / 2
        misfit = mean_misfit(blobs.misfit(batch, centres, blur * BLUR**2), batch)
        return misfit + FEW * mixture().abs().sum(1).mean()

    descend(
        loss, len(cloud.weights), [leaning, offsets, *blobs.parameters()], network, UPDATES, RATES
    )
    points = network(cloud, foreground.hub)
    return network, blobs, points, mixture() @ points + offsets / 2


def _candidates(foreground: Foreground, cloud: Cloud, runs: np.ndarray) -> list[Camera]:
    """Return cameras with the likeliest sets of joints."""
    network, blobs, points, tracks = _tracked(foreground, cloud)
    mass = cloud.weights.sum(1)
    misfits = blobs.misfit(cloud, tracks).where(mass > mass.median() / 2, torch.inf)
    rows = misfits.argsort()[: int(CLEAR * misfits.isfinite().sum()) + 1]
    cloud, points, tracks, runs = cloud.pick(rows), points[rows], tracks[rows], runs[rows]

    tried: list[tuple[float, Camera]] = []
    precisions = array(blobs.shares.softmax(0) / blobs.variances())
    for joints in explanations(array(tracks), precisions, runs):
        pose = torch.from_numpy(np.hstack(joints)).float()
        if tried and pose.shape[1] > tried[0][1].size + 1:
            break
        camera = Camera(foreground, *(part.shape[1] for part in joints))
        camera.keypoints, camera.blobs = copy.deepcopy((network, blobs))
        camera.linkage.assume(pose, tracks)
        read_out(camera, points, pose)
        misses = (camera.linkage(pose) - tracks).square().mean((0, 2))
        camera.blobs.sizes.add_((blobs.variances(misses) / blobs.variances()).log() / 2)
        train(camera, cloud, points)
        tried = sorted([*tried, (_cost(camera, cloud, runs), camera)], key=itemgetter(0))
    return [camera for cost, camera in tried[:FINALISTS] if cost < tried[0][0] + CLOSE]


def _cost(camera: Camera, cloud: Cloud, runs: np.ndarray) -> float:
    """The misfit, with the price of the joints. A hinge that is none costs thrice."""
    pose, doubts = camera.registered(some := cloud.pick(slice(None, None, 4)))
    turns = np.exp(1j * array(pose[:, : camera.angles]).T)
    false = sum(not turns_in_runs(own, runs[::4]) for own in turns)
    price = JOINT + FREEDOM / some.weights.sum(1).mean()
    return float(mean_misfit(doubts[:, -1], some) + price * (camera.size + 2 * false))


def _calibrate(camera: Camera, cloud: Cloud, runs: np.ndarray) -> None:
    """Set the zeros, the order of the links, what counts as a reading, and what never moves."""
    pose, doubts = camera.registered(cloud)
    usual = doubts.median(0).values
    camera.limits.copy_(torch.cat([VAGUE * usual[:-1], usual[-1:] + WRONG]))
    shares, reaches = camera.blobs.shares.softmax(0), camera.linkage.reaches()
    # The link that carries most comes first. It carries the next if it moves all of its blobs.
    order = (reaches @ shares).argsort(descending=True).tolist()
    camera.chain.zero_()
    for place, link in enumerate(order):
        right, down = shares @ camera.linkage.arms[link]
        camera.zeros[link], camera.chain[place, link] = torch.pi / 2 - down.atan2(right), -1
        moved, before = shares * reaches[link], reaches[order[place - 1]]
        if place and moved @ before > moved.sum() * before.max() / 2:
            camera.chain[place, order[place - 1]] = 1
    readings = array(camera.readings(pose).where(doubts[:, :-1] <= camera.limits[:-1], torch.nan))
    places, pixel = range(camera.angles, camera.size), 1 / max(camera.foreground.shape)
    camera.settled = [p for p in places if within_runs(readings[:, p], runs) < STILL * pixel]
