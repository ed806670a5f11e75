"""What each side of a job will learn of the other, in a few lines for the deployment's README."""

import math
import textwrap
from collections import defaultdict

from flwr_vfl.clients.levels import level_count
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.protocol.messages import MAX_LEVELS
from flwr_vfl.simulation.job import Job

_WIDTH = 100
_OF_THE_HOLDER = (
    "Each party learns how many labelled rows there are, which of its own ids are among them, and "
    "which of those train, validate and test. It learns nothing of another party's rows, and not "
    "which ids are scored later."
)
_OF_THE_PARTIES = (
    "The label holder learns how many rows each party has, and which of the ids that it asks about "
    "the party holds. Values, column names and weights stay with the party."
)
_TO_CHECK = (
    "Each side can check this later. The label holder runs `flwr-vfl audit label-holder/store "
    "--only privacy`. A party runs `flwr-vfl log party.toml`, and with all of flwr_vfl installed, "
    "`flwr-vfl audit party.toml`."
)


def disclosure(job: Job) -> str:
    """Return Markdown that holds for as long as neither side changes its file."""
    alike = defaultdict(list)
    for name in job.names:
        alike[_release(job.parties[name])].append(name)
    releases = [f"From {', '.join(names)} it gets {text}" for text, names in alike.items()]
    points = [_OF_THE_HOLDER, _labels(job), _OF_THE_PARTIES, *releases]
    listed = (textwrap.fill(f"- {point}", _WIDTH, subsequent_indent="  ") for point in points)
    return "\n".join([*listed, "", textwrap.fill(_TO_CHECK, _WIDTH, break_on_hyphens=False), ""])


def _labels(job: Job) -> str:
    if job.sums_epsilon is not None:
        return (
            "A party sees no label. The gradient reaches it encrypted, and it gets back noisy sums "
            "over many rows, which are differentially private in each label, with ε = "
            f"{job.sums_epsilon:g} for each training. That holds if the party follows the "
            "protocol: one that alters its code can learn more."
        )
    if job.label_epsilon is not None:
        return (
            "The gradient goes in the clear, so a party can read each training label after it was "
            f"randomised at ε = {job.label_epsilon:g}."
        )
    return "**A party can read every training label**, because the gradient goes in the clear."


def _release(party: PartySettings) -> str:
    if (levels := level_count(party.levels, 1)) is None:
        return (
            "real numbers for each row, since `levels` is off. **From those it can rebuild much of "
            "the party's rows.**"
        )
    several = f", or {math.log2(MAX_LEVELS):g} with more than two classes or several targets"
    return (
        f"at most {math.ceil(math.log2(levels))} bits about a row from each model"
        f"{several * (party.levels == 'auto')}, and the row's reason code if the party lists any. "
        "About the rows that a model was trained on, it can learn more."
    )
