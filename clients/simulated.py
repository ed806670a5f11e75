"""The ClientApp of ``flwr run .``: each simulated node is one party of the run config's job."""

from flwr_vfl import Job, simulated_party_app

app = simulated_party_app(Job.from_context)
