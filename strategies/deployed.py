"""The ServerApp of a deployment: it trains or predicts as the label holder's own file says."""

from flwr_vfl import server_app

app = server_app()
