"""Trains a camera whose joints are given."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from physzoo.numerics.soap import WARM_UP, Soap
from physzoo.perception.camera import Camera
from physzoo.perception.foreground import Cloud

BATCH, UPDATES, TRIAL = 24, 700, 80  # frames; updates of a network; those of a trial without one
RATES = (0.01, 0.003)  # of the blobs, and of a network that is already near its end
BLUR = 0.15  # units, at first: about how far the guessed pose puts a blob off
RIDGE = 2e-3  # squared units: about the error of a keypoint
ADJUSTED, ITERATIONS = 150, 200  # frames and steps of the bundle adjustment


def train(camera: Camera, cloud: Cloud, points: Tensor | None = None) -> None:
    """Train the blobs on the pose that the network finds; briefly, if its `points` are given."""

    def loss(rows: Tensor, blur: float) -> Tensor:
        batch = cloud.pick(rows)
        centres = camera.linkage(camera.guessed(batch, None if points is None else points[rows]))
        misfits = camera.blobs.misfit(batch, centres, blur * BLUR**2)
        return mean_misfit(misfits, batch) + camera.linkage.prior()

    camera.requires_grad_()
    parameters = [*camera.linkage.parameters(), *camera.blobs.parameters()]
    network = nn.ModuleList([camera.readout, *[camera.keypoints] * (points is None)])
    descend(
        loss, len(cloud.weights), parameters, network, UPDATES if points is None else TRIAL, RATES
    )


@torch.no_grad()
def adjust(camera: Camera, cloud: Cloud) -> None:
    """Fit the linkage and each frame's pose together: a bundle adjustment.

    A short arc is nearly as well told by a nearer pivot and a wider angle. Small steps never leave
    such a valley, and a quasi-Newton method does.
    """
    some = cloud.pick(slice(None, None, -(-len(cloud.weights) // ADJUSTED)))
    pose, doubts = camera.registered(some)
    camera.linkage.note(pose)
    # In these units, each frame's pose is about as stiff as a point of the linkage.
    units = (doubts[:, :-1].median(0).values * some.weights.sum() / 10).sqrt()
    moves = torch.zeros_like(pose, requires_grad=True)
    parameters = [moves, *camera.linkage.parameters(), *camera.blobs.parameters()]
    parameters = [parameter for parameter in parameters if parameter.numel()]
    solver = torch.optim.LBFGS(
        parameters, max_iter=ITERATIONS, history_size=50, line_search_fn="strong_wolfe"
    )

    def cost() -> Tensor:
        solver.zero_grad()
        misfits = camera.blobs.misfit(some, camera.linkage(pose + units * moves))
        (total := mean_misfit(misfits, some) + camera.linkage.prior()).backward()
        return total

    solver.step(cost)
    solver.zero_grad()
    read_out(camera, camera.keypoints(some, camera.foreground.hub), pose + units * moves)


def read_out(camera: Camera, points: Tensor, pose: Tensor) -> None:
    """Regress a pose on keypoints. Without a ridge, two that coincide would get huge weights."""
    inputs, targets, layer = points.flatten(1), camera.linkage.terms(pose), camera.readout
    x = (inputs - inputs.mean(0)).double()
    gram = x.T @ x + RIDGE * len(x) * torch.eye(x.shape[1])
    layer.weight.copy_(torch.linalg.solve(gram, x.T @ targets.double()).T)
    layer.bias.copy_(targets.mean(0) - layer.weight @ inputs.mean(0))


def descend(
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


def mean_misfit(misfits: Tensor, cloud: Cloud) -> Tensor:
    mass = cloud.weights.sum(1)
    return misfits @ mass / (mass.sum() + 1e-3)
