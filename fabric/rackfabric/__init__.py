"""Simulate GPU cluster networks: how fast collectives run, what limits them, and what to buy.

The names in `__all__` are the public interface, and stay in every release. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rackfabric.base.errors import InputError, NoAnswerError, RackfabricError
from rackfabric.base.version import __version__

if TYPE_CHECKING:
    from rackfabric import solver
    from rackfabric.calibration.acceptance import acceptance
    from rackfabric.calibration.calibrate import calibrate
    from rackfabric.calibration.compare import compare
    from rackfabric.calibration.validate import validate
    from rackfabric.jobs.job import Job
    from rackfabric.present.run import write_report
    from rackfabric.questions.bench import bench
    from rackfabric.questions.catalog import init, list_shipped
    from rackfabric.questions.describe import describe
    from rackfabric.questions.export import export_htsim
    from rackfabric.questions.llm import search_layouts, serve, train
    from rackfabric.questions.replay import replay
    from rackfabric.questions.run import run
    from rackfabric.questions.simulate import simulate
    from rackfabric.studies.failures.resilience import resilience
    from rackfabric.studies.planning.plan import plan
    from rackfabric.studies.sweep import sweep
    from rackfabric.topology.cluster import Cluster, load_cluster
    from rackfabric.workloads.replay.workload import Replay
    from rackfabric.workloads.serving.workload import Serving
    from rackfabric.workloads.training.workload import Training

__all__ = [
    "Cluster",
    "InputError",
    "Job",
    "NoAnswerError",
    "RackfabricError",
    "Replay",
    "Serving",
    "Training",
    "__version__",
    "acceptance",
    "bench",
    "calibrate",
    "compare",
    "describe",
    "export_htsim",
    "init",
    "list_shipped",
    "load_cluster",
    "plan",
    "replay",
    "resilience",
    "run",
    "search_layouts",
    "serve",
    "simulate",
    "solver",
    "sweep",
    "train",
    "validate",
    "write_report",
]

# Each name is imported on first use: NumPy alone would double the time that `rackfabric --help` takes.
_HOMES = {
    "Cluster": "topology.cluster",
    "Job": "jobs.job",
    "Replay": "workloads.replay.workload",
    "Serving": "workloads.serving.workload",
    "Training": "workloads.training.workload",
    "acceptance": "calibration.acceptance",
    "bench": "questions.bench",
    "calibrate": "calibration.calibrate",
    "compare": "calibration.compare",
    "describe": "questions.describe",
    "export_htsim": "questions.export",
    "init": "questions.catalog",
    "list_shipped": "questions.catalog",
    "load_cluster": "topology.cluster",
    "plan": "studies.planning.plan",
    "replay": "questions.replay",
    "resilience": "studies.failures.resilience",
    "run": "questions.run",
    "search_layouts": "questions.llm",
    "serve": "questions.llm",
    "simulate": "questions.simulate",
    "sweep": "studies.sweep",
    "train": "questions.llm",
    "validate": "calibration.validate",
    "write_report": "present.run",
}


def __getattr__(name: str) -> Any:
    if name == "solver":
        return import_module("rackfabric.solver")
    if name in _HOMES:
        return getattr(import_module(f"rackfabric.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'rackfabric' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
