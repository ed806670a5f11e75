"""RVFR, composed stage by stage. As it stands, it gives the model that ``defense="rvfr"`` does.

Run it with ``flwr run strategies/composed_rvfr --federation-config num-supernodes=4``.
"""

from flwr.app import Context

from flwr_vfl import Job, simulated_party_app, simulated_server_app
from flwr_vfl.defenses import AutoencoderRecovery, Consensus, Purification, Quarantine

STAGES = [
    Quarantine(),  # Each party trains under a head of its own.
    AutoencoderRecovery(false_alarms=0.02),  # Learns to predict each block from the others.
    Purification(liars=1),  # Drops the blocks that the others contradict.
    Consensus(liars=1),  # Overrules a head that was fooled, and certifies rows.
]


def job(context: Context, nodes: int) -> Job:
    """Return the run config's job, or else the embedded digits, defended by `STAGES`."""
    return Job.from_context(context, nodes, defense="none", hooks=STAGES)


server = simulated_server_app(job)
client = simulated_party_app(job)
