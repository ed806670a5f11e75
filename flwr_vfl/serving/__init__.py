"""The label holder's HTTP endpoint for live scoring, and the ServerApp that can run it."""
