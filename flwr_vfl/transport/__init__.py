"""Finding the parties on a Flower grid, sending requests and retrying them."""
