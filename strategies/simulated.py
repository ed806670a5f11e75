"""The ServerApp of ``flwr run .``: train the run config's job, or else the embedded digits."""

from flwr_vfl import Job, simulated_server_app

app = simulated_server_app(Job.from_context)
