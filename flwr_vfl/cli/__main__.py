"""``python -m flwr_vfl.cli``."""

from flwr_vfl.cli import main

main()
