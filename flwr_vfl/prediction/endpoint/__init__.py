"""The HTTP endpoint for live scoring."""
