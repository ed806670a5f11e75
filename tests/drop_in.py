"""An app laid out as ``flwr new`` does, which runs FedAvg and then a vertical training."""

from tests.federations import tables, write

FILES = {
    "pyproject.toml": """
[project]
name = "myapp"
version = "1.0.0"
description = ""
license = "Apache-2.0"

[tool.flwr.app]
publisher = "someone"

[tool.flwr.app.components]
serverapp = "myapp.server_app:app"
clientapp = "myapp.client_app:app"
""",
    "myapp/__init__.py": "",
    "myapp/client_app.py": """
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_vfl import party_app

app = ClientApp()


@app.train()
def train(message, context):
    arrays = ArrayRecord([a + 1 for a in message.content["arrays"].to_numpy_ndarrays()])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)


party_app(app, simulated=["a.toml", "b.toml"])
""",
    "myapp/server_app.py": """
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from flwr_vfl import VerticalStrategy, predict_on_grid

app = ServerApp()


@app.main()
def main(grid, context):
    result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(1)]), num_rounds=1)
    Path("averaged.txt").write_text(str(result.arrays.to_numpy_ndarrays()[0].tolist()))
    strategy = VerticalStrategy(
        labels="labels.csv", target="y", parties=["a", "b"], store="server-store", rounds=2
    )
    strategy.start(grid, ArrayRecord())
    predict_on_grid(grid, store="server-store", rows="labels.csv").to_csv("scored.csv", index=False)
""",
}


def write_drop_in(app, data):
    """Write the app into the folder `app`, and the files that it names into `data`."""
    for name, text in FILES.items():
        (app / name).parent.mkdir(parents=True, exist_ok=True)
        (app / name).write_text(text)
    for name in write(tables(150, "ab"), data)["parties"]:
        keys = f'name = "{name}"\ndata = "{name}.csv"\nstore = "{name}-store"\nlevels = "off"\n'
        (data / f"{name}.toml").write_text(keys)
