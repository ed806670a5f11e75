"""The label holder's logger."""

import logging

# A child of Flower's logger, so that `flwr run --stream` shows it.
logger = logging.getLogger("flwr.vfl")
