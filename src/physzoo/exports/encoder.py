"""An agent's camera as ONNX, from a picture to the observation that `act` takes."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from physzoo.control.barriers import typical_states
from physzoo.errors import PhyszooError, require
from physzoo.numerics.matrices import array
from physzoo.perception.camera import Camera
from physzoo.perception.pictures import Pictures
from physzoo.rl.agent import Agent

FILE = "encoder.onnx"
TRIED, TOLERANCE = 16, 1e-3  # pictures; radians or lengths of the picture, in single precision


def without_camera(agent: Agent) -> Agent:
    """Return the same agent, which takes the camera's readings and then its other sensors."""
    blind = copy.copy(agent)
    blind.camera = None
    blind.spaces = replace(agent.spaces, paths=(), pictures=None, lens=())
    return blind


def encoder_onnx(agent: Agent) -> bytes:
    """It is run in ONNX Runtime, on pictures that the camera draws, and must read the same."""
    camera, pictures = agent.camera, agent.spaces.pictures
    assert camera and pictures
    require("onnxscript", "export")
    runtime, encoder = require("onnxruntime", "export"), _Encoder(camera, pictures).eval()
    readings = array(typical_states(agent.model, 0.5, TRIED))[:, : camera.size]
    samples = torch.from_numpy(np.array([pictures.picture(f) for f in camera.drawn(readings)]))
    with _quietly():
        program = torch.onnx.export(
            encoder,
            (samples[:1],),
            input_names=["picture"],
            output_names=["readings"],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:  # they hold the paths of the source files
        node.metadata_props.clear()
    content = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    theirs = np.concatenate([session.run(None, {"picture": s[None].numpy()})[0] for s in samples])
    ours = array(encoder(samples))
    # Two pixels that tie may enter the cloud in another order, so one picture may differ.
    if np.isclose(theirs, ours, 0, TOLERANCE, equal_nan=True).all(1).sum() < TRIED - 1:
        raise PhyszooError("The ONNX export of the camera differs from it, so it was not written.")
    return content


class _Encoder(nn.Module):
    def __init__(self, camera: Camera, pictures: Pictures) -> None:
        super().__init__()
        self.camera, self.pictures = camera, pictures

    def forward(self, picture: Tensor) -> Tensor:
        return self.camera(self.pictures.frames(picture)).double()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of every library that it could have used."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
