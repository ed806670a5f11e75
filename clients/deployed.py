"""The ClientApp of a deployment: a SuperNode is the party that its own node config names."""

from flwr_vfl import party_app

app = party_app()
