"""Where simulated parties run: in this process, or on Flower's Ray simulation."""
