"""Learns a `Camera` from frames alone.

Blobs first follow free keypoints. Their tracks show the joints. Then they move by those joints
alone, and the network learns to find the pose at which they explain the pixels best.
"""

import copy
from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from physzoo.numerics.matrices import array
from physzoo.numerics.soap import WARM_UP, Soap
from physzoo.perception.blobs import BLOBS, Blobs
from physzoo.perception.camera import CHUNK, Camera
from physzoo.perception.foreground import Cloud, Foreground
from physzoo.perception.joints import explanations, terms_of, turns_in_runs, within_runs
from physzoo.perception.keypoints import KEYPOINTS, Keypoints

FRAMES, BATCH, UPDATES = 1500, 24, 700  # that are learned from; in a batch; of each stage
TRIAL, FINALISTS = 80, 3  # updates by which a set of joints is judged; sets that are trained on
RATES, FINE_RATES = (0.02, 0.01), (0.01, 0.003)
BLUR = 0.5  # units, at first: blobs must feel pixels from afar
FEW = 0.05  # the price of each keypoint that a blob leans on
RIDGE = 2e-3  # squared units: about the error of a keypoint
JOINT, FREEDOM = 0.12, 2.0  # the price of a joint in log-likelihood: of each pixel, and of a frame
SHEAR = 0.02  # that of motion which no turn gives; a short arc could be of any ellipse
APART = 1.0  # that of the blobs of one link turning about different pivots
IDLE, TILT = 0.03, 0.02  # that of a blob's turning with a link at all, and of perspective
STILL = 0.25  # pixels: a position that moves less within runs is settled, as a target is
CLEARLY = 0.03  # of log-likelihood, by which a new camera must beat the old
CLEAR = 0.8  # the share of the frames, the best explained, in which joints are sought
VAGUE, WRONG = 8.0, 1.5  # times the usual variance, and beyond the usual misfit: not a reading


def fit_camera(
    runs: Sequence[np.ndarray], old: Camera | None = None, progress: bool = False
) -> tuple[Camera, bool]:
    """`runs` are frames (T, height, width, 3). A copy of an `old` camera is trained on, and kept
    unless a new one explains the frames better. Also return whether readings mean what they did."""
    frames, origins = _sampled(runs)
    foreground = Foreground.of(frames[:: -(-len(frames) // 400)])
    with torch.no_grad():
        cloud = Cloud(*map(torch.cat, zip(*map(foreground, frames.split(CHUNK)))))
    with tqdm(desc="finding the joints", total=2, disable=not progress, leave=False) as bar:
        cameras = _candidates(foreground, cloud, origins)
        bar.update()
        if own := copy.deepcopy(old):
            own.foreground, own.blobs.unit = foreground, foreground.unit
            cameras.append(own)
        costs = [_refined(camera, cloud, origins) - CLEARLY * (camera is own) for camera in cameras]
    print([(round(c, 2), k.angles, k.positions) for c, k in zip(costs, cameras)])
    camera = cameras[int(np.argmin(costs))].requires_grad_(False)
    _calibrate(camera, cloud, origins)
    if camera is not own or old is None:
        return camera, False
    return camera, camera.settled == old.settled and camera.linkage.equal(old.linkage)


def _sampled(runs: Sequence[np.ndarray]) -> tuple[Tensor, np.ndarray]:
    """As many frames of each run, since a long one mostly rests; and the run of each."""
    share = -(-FRAMES // len(runs))
    picked = [run[np.unique(np.linspace(0, len(run) - 1, share).astype(int))] for run in runs]
    origins = np.repeat(np.arange(len(runs)), list(map(len, picked)))
    return torch.from_numpy(np.concatenate(picked)), origins


def _descend(
    loss: Callable[[Tensor, float], Tensor],
    frames: int,
    parameters: Sequence[Tensor],
    network: nn.Module,
    updates: int,
    rates: tuple[float, float],
) -> None:
    """`loss` takes the rows of a batch, and a blur that falls from 1 to 0 in the first half.

    `rates` are those of the parameters and of the network.
    """
    soap = Soap(network, (0.9, 0.99), 2)
    adam = torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)
    with torch.enable_grad():
        for index in range(updates):
            share = min(1, (index + 1) / WARM_UP, 2 * (1 - index / updates))
            cost = loss(torch.randint(frames, (BATCH,)), max(0.0, 1 - 2 * index / updates) ** 2)
            gradients = torch.autograd.grad(
                cost, [*parameters, *soap.tuned], materialize_grads=True
            )
            for parameter, gradient in zip(parameters, gradients):
                parameter.grad = gradient.contiguous()  # as the fused step assumes
            adam.param_groups[0]["lr"] = rates[0] * share
            adam.step()
            soap.step(gradients[len(parameters) :], rates[1] * share)
    adam.zero_grad()


def _mean(misfits: Tensor, cloud: Cloud) -> Tensor:
    mass = cloud.weights.sum(1)
    return misfits @ mass / (mass.sum() + 1e-3)


@torch.no_grad()
def _candidates(foreground: Foreground, cloud: Cloud, runs: np.ndarray) -> list[Camera]:
    """Return cameras with the sets of joints that the tracks of free blobs show."""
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
        misfit = _mean(blobs.misfit(batch, centres, blur * BLUR**2), batch)
        return misfit + FEW * mixture().abs().sum(1).mean()

    _descend(
        loss, len(cloud.weights), [leaning, offsets, *blobs.parameters()], network, UPDATES, RATES
    )
    points = network(cloud, foreground.hub)
    tracks = mixture() @ points + offsets / 2
    mass = cloud.weights.sum(1)
    misfits = blobs.misfit(cloud, tracks).where(mass > mass.median() / 2, torch.inf)
    rows = misfits.argsort()[: int(CLEAR * misfits.isfinite().sum()) + 1]
    cloud, points, tracks = cloud.pick(rows), points[rows], tracks[rows]

    tried: list[tuple[float, Camera]] = []
    precisions = array(blobs.shares.softmax(0) / blobs.variances())
    for joints in explanations(array(tracks), precisions, runs[rows]):
        if tried and len(joints) > tried[0][1].size + 1:
            break
        angles = sum(joint.is_angle for joint in joints)
        camera = Camera(foreground, angles, len(joints) - angles)
        camera.keypoints, camera.blobs = copy.deepcopy((network, blobs))
        terms = torch.from_numpy(terms_of(joints)).float()
        _regress(camera.shape, terms, tracks.flatten(1))
        _regress(camera.readout, points.flatten(1), terms)
        misses = (camera.shape(terms).view_as(tracks) - tracks).square().mean((0, 2))
        camera.blobs.sizes.add_((blobs.variances(misses) / blobs.variances()).log() / 2)
        tried = sorted([*tried, (_refined(camera, cloud, runs[rows], points), camera)], key=itemgetter(0))
    print([(round(c, 2), k.angles, k.positions) for c, k in tried])
    return [camera for cost, camera in tried[:FINALISTS] if cost < tried[0][0] + JOINT / 2]


def _regress(layer: nn.Linear, inputs: Tensor, targets: Tensor) -> None:
    """With a ridge, since keypoints that coincide would get huge weights of opposite signs."""
    x = (inputs - inputs.mean(0)).double()
    gram = x.T @ x + RIDGE * len(x) * torch.eye(x.shape[1])
    layer.weight.copy_(torch.linalg.solve(gram, x.T @ targets.double()).T)
    layer.bias.copy_(targets.mean(0) - layer.weight @ inputs.mean(0))


def _refined(camera: Camera, cloud: Cloud, runs: np.ndarray, points: Tensor | None = None) -> float:
    """Train the blobs on the pose that the network finds; briefly, if its `points` are given.

    Return the misfit, with the price of the joints.
    """

    def loss(rows: Tensor, blur: float) -> Tensor:
        batch = cloud.pick(rows)
        centres = camera.centres(camera.guessed(batch, None if points is None else points[rows]))
        cos, sin = _turning(camera)
        shear = (cos[..., 0] - sin[..., 1]).square() + (cos[..., 1] + sin[..., 0]).square()
        misfit = _mean(camera.blobs.misfit(batch, centres, blur * (BLUR / 3) ** 2), batch)
        reaches = ((cos.square() + sin.square()).sum(2) + 1e-4).sqrt()
        turns = (2 * reaches.detach()).square().tanh()
        pivots = camera.shape.bias.view(BLOBS, 2)
        common = turns @ pivots / (turns.sum(1, keepdim=True) + 1e-6)
        apart = turns * (pivots - common[:, None]).square().sum(2)
        priors = SHEAR * shear + APART * apart + IDLE * (4 * reaches).tanh()
        return misfit + priors.sum(0).mean() + TILT * camera.tilt.square().sum()

    camera.requires_grad_()
    parameters = [camera.tilt, *camera.shape.parameters(), *camera.blobs.parameters()]
    network = nn.ModuleList([camera.readout, *[camera.keypoints] * (points is None)])
    updates = UPDATES if points is None else TRIAL
    _descend(loss, len(cloud.weights), parameters, network, updates, FINE_RATES)
    with torch.no_grad():
        pose, doubts = camera.registered(some := cloud.pick(slice(None, None, 4)))
    angles = array(pose[:, : camera.angles]).T
    false = sum(not turns_in_runs(np.c_[np.cos(a), np.sin(a)], runs[::4]) for a in angles)
    price = JOINT + FREEDOM / some.weights.sum(1).mean()
    return float(_mean(doubts[:, -1], some) + price * (camera.size + 2 * false))


def _turning(camera: Camera) -> Tensor:
    """How each blob moves with each cosine and sine, (2, angles, BLOBS, 2)."""
    return camera.shape.weight[:, : 2 * camera.angles].T.reshape(2, camera.angles, BLOBS, 2)


@torch.no_grad()
def _calibrate(camera: Camera, cloud: Cloud, runs: np.ndarray) -> None:
    """Set the zeros, the order of the links, what counts as a reading, and what never moves."""
    pose, doubts = camera.registered(cloud)
    usual = doubts.median(0).values
    camera.limits.copy_(torch.cat([VAGUE * usual[:-1], usual[-1:] + WRONG]))
    shares, (cos, sin) = camera.blobs.shares.softmax(0), _turning(camera)
    reaches = (cos.square() + sin.square()).sum(2).sqrt()
    # The link that carries most comes first. A link carries the next if it moves all of its blobs.
    order, linkage = (
        (reaches @ shares).argsort(descending=True).tolist(),
        torch.zeros_like(camera.linkage),
    )
    for place, link in enumerate(order):
        right, down = shares @ cos[link]
        camera.zeros[link] = torch.pi / 2 - down.atan2(right)
        linkage[place, link] = -1
        moved = shares * reaches[link]
        if (
            place
            and moved @ reaches[order[place - 1]]
            > moved.sum() * reaches[order[place - 1]].max() / 2
        ):
            linkage[place, order[place - 1]] = 1
    camera.linkage.copy_(linkage)
    readings = array(camera.readings(pose).where(doubts[:, :-1] <= camera.limits[:-1], torch.nan))
    places, pixel = range(camera.angles, camera.size), 1 / max(camera.foreground.shape)
    camera.settled = [
        place for place in places if within_runs(readings[:, [place]], runs) < STILL * pixel
    ]
