"""The label holder: `VerticalStrategy`, its hooks, and the defences built from them."""

import logging

# A child of Flower's logger, so that `flwr run --stream` shows it.
logger = logging.getLogger("flwr.vfl")
