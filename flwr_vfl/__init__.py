"""Robust, privacy-aware vertical federated learning on Flower.

The names are imported on first use, because a deployed party starts a new process for every
message. They are listed twice, because a Flower App Bundle cannot carry a stub file.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from flwr_vfl.clients.app import party_app as party_app
    from flwr_vfl.clients.settings import Party as Party
    from flwr_vfl.deployment.server_app import server_app as server_app
    from flwr_vfl.errors import VflError as VflError
    from flwr_vfl.heads.head import Head as Head
    from flwr_vfl.hooks.party import PartyContext as PartyContext
    from flwr_vfl.hooks.party import PartyHook as PartyHook
    from flwr_vfl.hooks.server import Hook as Hook
    from flwr_vfl.hooks.server import HookContext as HookContext
    from flwr_vfl.learners.estimator import Estimator as Estimator
    from flwr_vfl.prediction.predictor import predict_on_grid as predict_on_grid
    from flwr_vfl.simulation.evaluation import evaluate as evaluate
    from flwr_vfl.simulation.flower_run import simulated_server_app as simulated_server_app
    from flwr_vfl.simulation.job import Job as Job
    from flwr_vfl.simulation.parties import simulated_party_app as simulated_party_app
    from flwr_vfl.simulation.prediction import Predictor as Predictor
    from flwr_vfl.simulation.prediction import predict as predict
    from flwr_vfl.simulation.training import train as train
    from flwr_vfl.strategies.vertical import VerticalStrategy as VerticalStrategy

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "learners.estimator": ["Estimator"],
        "heads.head": ["Head"],
        "clients.app": ["party_app"],
        "clients.settings": ["Party"],
        "errors": ["VflError"],
        "hooks.party": ["PartyContext", "PartyHook"],
        "hooks.server": ["Hook", "HookContext"],
        "simulation.evaluation": ["evaluate"],
        "simulation.flower_run": ["simulated_server_app"],
        "simulation.job": ["Job"],
        "simulation.prediction": ["Predictor", "predict"],
        "simulation.parties": ["simulated_party_app"],
        "simulation.training": ["train"],
        "deployment.server_app": ["server_app"],
        "prediction.predictor": ["predict_on_grid"],
        "strategies.vertical": ["VerticalStrategy"],
    },
)
