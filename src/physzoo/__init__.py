"""Physics-informed dynamics models behind one interface.

Names are imported on first use, so that `import physzoo` and `physzoo --help` stay instant.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "PhyszooError": "errors",
    "Angle": "system.channels",
    "Input": "system.channels",
    "Momentum": "system.channels",
    "Position": "system.channels",
    "Quaternion": "system.channels",
    "Scalar": "system.channels",
    "Velocity": "system.channels",
    "Graph": "system.domains",
    "Grid": "system.domains",
    "System": "system.system",
    "Trajectories": "data.trajectories",
    "Dynamics": "dynamics.interface",
    "State": "dynamics.state",
    "Flow": "dynamics.flow",
    "families": "models.table",
    "register": "models.table",
    "fit": "fitting.fit",
    "read_logs": "data.logs",
    "dataset": "data.named",
    "datasets": "data.named",
    "band": "dynamics.bands",
    "calibrate": "fitting.calibration",
    "FitWarning": "errors",
    "report": "reports.page",
    "evaluate": "fitting.scores",
    "compare": "fitting.compare",
    "solve_pinn": "pinns.solve",
    "load_solution": "pinns.solution",
    "fit_operator": "operators.fit",
    "load_operator": "operators.operator",
    "read_fields": "data.fields",
    "read_mesh": "data.meshes",
    "Ensemble": "fitting.ensemble",
    "discover": "discovery.discover",
    "distill": "discovery.distill",
    "Projected": "constraints.projected",
    "EnergyPenalty": "constraints.penalties",
    "InvariantPenalty": "constraints.penalties",
    "PenetrationPenalty": "constraints.penalties",
    "ResidualPenalty": "constraints.penalties",
    "SafetyFilter": "constraints.safety",
    "Certificate": "constraints.certificate",
    "Filtered": "filtering.filtered",
    "PhyFilter": "filtering.phyfilter",
    "Compensator": "filtering.compensation",
    "train": "rl.train",
    "sweep": "rl.sweep",
    "Planner": "rl.planner",
    "load": "hub.loading",
    "load_agent": "hub.loading",
    "pretrained": "hub.index",
    "pull": "hub.sources",
    "push": "hub.pushing",
    "export": "hub.export",
    "linearise": "dynamics.linearisation",
    "ModelEnv": "envs.learned",
    "VectorModelEnv": "envs.learned",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'physzoo' has no attribute {name!r}")
    return getattr(import_module(f"physzoo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
