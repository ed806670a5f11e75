"""Robust, privacy-aware vertical federated learning on Flower.

The names here, and the attacks in `flwr_vfl.attacks`, are the public API. They are imported on
first use, because a deployed party starts a new process for every message.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flwr_vfl.clients.app import party_app
    from flwr_vfl.clients.hooks import PartyContext, PartyHook
    from flwr_vfl.clients.settings import Party
    from flwr_vfl.errors import VflError
    from flwr_vfl.jobs.flower_run import simulated_server_app
    from flwr_vfl.jobs.job import Job
    from flwr_vfl.jobs.label_holder import server_app
    from flwr_vfl.jobs.prediction import predict
    from flwr_vfl.jobs.simulation import simulated_party_app
    from flwr_vfl.jobs.training import train
    from flwr_vfl.strategies.hooks import Hook, HookContext
    from flwr_vfl.strategies.prediction import predict_on_grid
    from flwr_vfl.strategies.vertical import VerticalStrategy

__all__ = [
    "Hook",
    "HookContext",
    "Job",
    "Party",
    "PartyContext",
    "PartyHook",
    "VerticalStrategy",
    "VflError",
    "party_app",
    "predict",
    "predict_on_grid",
    "server_app",
    "simulated_party_app",
    "simulated_server_app",
    "train",
]

_HOMES = {
    "Hook": "strategies.hooks",
    "HookContext": "strategies.hooks",
    "Job": "jobs.job",
    "Party": "clients.settings",
    "PartyContext": "clients.hooks",
    "PartyHook": "clients.hooks",
    "VerticalStrategy": "strategies.vertical",
    "VflError": "errors",
    "party_app": "clients.app",
    "predict": "jobs.prediction",
    "predict_on_grid": "strategies.prediction",
    "server_app": "jobs.label_holder",
    "simulated_party_app": "jobs.simulation",
    "simulated_server_app": "jobs.flower_run",
    "train": "jobs.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flwr_vfl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"flwr_vfl.{_HOMES[name]}"), name)
