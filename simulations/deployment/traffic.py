"""Start a deployment's endpoint, and call it at a steady rate."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import httpx
import tomli_w

from flwr_vfl.deployment.label_holder import DEFAULT_FILE
from flwr_vfl.settings import read_toml
from simulations.deployment.cluster import Cluster

_MOST_AT_ONCE = 200


def start_endpoint(cluster: Cluster, model: str = "", **settings: Any) -> httpx.Client:
    """Run the app's endpoint as the process ``endpoint``, and return a client once it listens."""
    file, port = cluster.holder / DEFAULT_FILE, cluster.ports["endpoint"]
    file.write_text(tomli_w.dumps(read_toml(file) | {"endpoint": {"port": port, **settings}}))
    cluster.submit("endpoint", action="endpoint", model=model)
    cluster.wait_until(lambda: "Listening on" in cluster.output("endpoint"), "endpoint")
    token = (cluster.holder / "endpoint-token").read_text().strip()
    return httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {token}"},
        timeout=300,
        trust_env=False,
    )


@dataclass
class Call:
    """One request about one id. Without any answer, its `status` is 0.

    It `is_excused` if it got a 503 that names only parties that had been killed.
    """

    id: str
    phase: str
    seconds: float = 0.0
    status: int = 0
    body: dict[str, Any] = field(default_factory=dict)
    is_excused: bool = False

    @property
    def row(self) -> dict[str, Any]:
        """The prediction, or nothing."""
        return dict(self.body["predictions"][0]) if self.status == httpx.codes.OK else {}


class Traffic:
    """Asks about random ids, however long earlier calls take.

    Attributes
    ----------
    phase : str
        What the calls that begin from now on are filed under.
    dead : set of str
        The parties that have been killed.
    """

    def __init__(self, client: httpx.Client, ids: Sequence[str], per_second: float) -> None:
        self.client, self._ids, self._pause = client, ids, 1 / per_second
        self.calls: list[Call] = []
        self.phase = ""
        self.dead: set[str] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Call until the block ends, and then wait for the last answers."""
        stopped, draws = threading.Event(), random.Random(0)

        def pace() -> None:
            while not stopped.wait(self._pause):
                self.calls.append(call := Call(draws.choice(self._ids), self.phase))
                callers.submit(self._ask, call)

        with ThreadPoolExecutor(_MOST_AT_ONCE) as callers:
            (pacer := threading.Thread(target=pace)).start()
            try:
                yield
            finally:
                stopped.set()
                pacer.join()

    def _ask(self, call: Call) -> None:
        began = time.monotonic()
        with contextlib.suppress(httpx.HTTPError, ValueError):
            reply = self.client.post("/v1/predict", json={"rows": [{"id": call.id}]})
            call.status, call.body = reply.status_code, reply.json()
        call.seconds = time.monotonic() - began
        if call.status == httpx.codes.SERVICE_UNAVAILABLE and call.body.get("failed"):
            call.is_excused = self.dead.issuperset(call.body["failed"])
