"""The ServerApp of a deployment: it trains, scores a data set, evaluates or answers live."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flwr_vfl.deployment import label_holder
from flwr_vfl.deployment.label_holder import DEFAULT_FILE, FILE_VARIABLE, LabelHolderFile
from flwr_vfl.errors import InputError
from flwr_vfl.flower import require_web_framework
from flwr_vfl.log import logger
from flwr_vfl.prediction.endpoint.settings import TOKEN_VARIABLE, EndpointSettings
from flwr_vfl.prediction.predictor import GridPredictor
from flwr_vfl.protocol.messages import Name
from flwr_vfl.settings import Settings, beside, local_encoders, read_toml
from flwr_vfl.store import storage
from flwr_vfl.store.promotions import model_in_use

TOKEN_FILE = "endpoint-token"


class RunConfig(Settings):
    """What run config may choose. It reaches every node, so it holds names and nothing else."""

    action: Literal["train", "predict", "evaluate", "endpoint"] = "train"
    model: Name | None = None
    dataset: Name | None = None
    against: Name | None = None
    base: Name | None = None


def server_app() -> ServerApp:
    """Return a ServerApp that trains or predicts as the label holder's own file says.

    The file is ``label-holder.toml`` in the SuperLink's working directory, or else the one that
    the environment variable ``FLWR_VFL_LABEL_HOLDER`` names. It is read anew by every run. The
    run config's ``action`` is ``"train"``, ``"predict"``, ``"evaluate"`` or ``"endpoint"``. Its
    ``model``, ``dataset`` and ``base`` replace the file's unless they are empty, and ``against``
    names a second model to evaluate. Without a ``model`` there, all but a training use the
    promoted one.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        path = Path(os.environ.get(FILE_VARIABLE, DEFAULT_FILE)).expanduser().absolute()
        if not path.is_file():
            raise InputError(
                f"{path} does not exist. Start the SuperLink in the folder that has "
                f"{DEFAULT_FILE}, or with its path in {FILE_VARIABLE}."
            )
        chosen = {k: v for k, v in context.run_config.items() if k in RunConfig.model_fields and v}
        config = RunConfig.parse(chosen, "the run config")
        if config.against and config.action != "evaluate":
            raise InputError("the run config: 'against' is only for action=\"evaluate\".")
        names = config.model_dump(include={"model", "dataset", "base"}, exclude_none=True)
        keys = read_toml(path)
        holder = LabelHolderFile.parse(keys | local_encoders(path, keys) | names, str(path))
        store = beside(path, holder.store)

        def in_use() -> LabelHolderFile:
            model = config.model or model_in_use(store, holder.model)
            return holder.model_copy(update={"model": model})

        match config.action:
            case "train":
                label_holder.train(grid, holder, path)
            case "predict":
                label_holder.predict(grid, in_use(), path)
            case "evaluate":
                label_holder.evaluate(grid, in_use(), path, config.against)
            case "endpoint":
                _endpoint(grid, holder, path, in_use)

    return app


def _endpoint(
    grid: Grid, holder: LabelHolderFile, path: Path, in_use: Callable[[], LabelHolderFile]
) -> None:
    require_web_framework()
    from flwr_vfl.prediction.endpoint.server import run_endpoint

    def load() -> GridPredictor:
        keys = label_holder.prediction_keys(in_use(), path) | settings.for_predictor
        return GridPredictor.load(grid, beside(path, holder.store), keys)

    settings = holder.endpoint or EndpointSettings()
    run_endpoint(load, settings, _token(path))


def _token(path: Path) -> str:
    """Return the token in the environment, or else the one in a file, which is made if need be."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    if not (file := beside(path, TOKEN_FILE)).exists():
        storage.write_bytes(file, f"{secrets.token_urlsafe(32)}\n".encode())
    if not file.is_file() or not (token := file.read_text(errors="replace").strip()):
        raise InputError(f"{file} holds no token. Delete it to get a new one.")
    logger.info("The bearer token is in %s", file)
    return token
