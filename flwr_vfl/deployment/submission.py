"""Submit a Flower run and find out how it ended: ``flwr run`` exits with 0 even if it fails."""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Sequence

from flwr_vfl.deployment.flower_command import ask_flwr, start_flwr
from flwr_vfl.errors import VflError
from flwr_vfl.flower import require

_STARTED = re.compile(r"Successfully started run (\d+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# From this line on, the log is a traceback. The run's status has its message.
_TRACEBACK = "ServerApp raised an exception"
_NO_HEARTBEAT = "No heartbeat received from the task"
_POLL_SECONDS = 5
_START_SECONDS = 45


def submit(
    app: str, superlink: str | None, options: Sequence[str], show: Callable[[str], object]
) -> None:
    """Run `app` to its end, and `show` each line of its log.

    Raises
    ------
    VflError
        If the run did not start, or ended in any way but by completing.
    """
    require("flwr-vfl run", "use 'flwr run --stream', which exits with 0 even if the run fails")
    connection = [superlink] if superlink else []
    run, hidden = "", False
    ended, stuck = threading.Event(), threading.Event()

    def watch() -> None:
        # Flower waits for ever for a process to pick the run up, and says nothing.
        while not ended.wait(_START_SECONDS):
            with contextlib.suppress(VflError):
                if (status := _status(run, connection)[0]) == "pending":
                    stuck.set()
                    ask_flwr("stop", run, *connection)
                    process.terminate()
                if status != "starting":
                    return

    with start_flwr("run", app, *connection, "--stream", *options) as process:
        for line in process.stdout or ():
            if not run and (started := _STARTED.search(line)):
                run = started[1]
                threading.Thread(target=watch, daemon=True).start()
            if not (hidden := hidden or _TRACEBACK in line):
                show(_COLOUR.sub("", line).rstrip())
    ended.set()
    if stuck.is_set():
        raise VflError(
            f"The run did not start within {_START_SECONDS} s, and was stopped. The SuperLink's "
            "own output has the cause. Most often its SuperExec has died because the certificate "
            "is not valid for 127.0.0.1: add IP:127.0.0.1 to its names, and restart the SuperLink."
        )
    if not run:
        raise VflError("The run did not start. Flower's reason is above.")
    status, details = _outcome(run, connection)
    if status == "finished:stopped":
        raise VflError(f"The run {run} was ended by 'flwr stop'.")
    if status != "finished:completed":
        why = details.removeprefix("ServerApp failed with exception: ") or "Flower gave no reason."
        if why == _NO_HEARTBEAT:
            why = "its ServerApp died. Run it again, and a training resumes from its checkpoint."
        whole_log = " ".join(["flwr log", run, *connection, "--show"])
        raise VflError(f"The run {status.removeprefix('finished:')}: {why} (See: {whole_log})")


def _outcome(run: str, connection: Sequence[str]) -> tuple[str, str]:
    # The log's stream can break off while the run goes on.
    while not (outcome := _status(run, connection))[0].startswith("finished"):
        time.sleep(_POLL_SECONDS)
    return outcome


def _status(run: str, connection: Sequence[str]) -> tuple[str, str]:
    if not (found := ask_flwr("list", *connection, "--run-id", run).get("runs")):
        raise VflError(
            f"The SuperLink does not say how the run {run} stands. Ask it with 'flwr list'."
        )
    return found[0]["status"], found[0].get("status-details", "")
