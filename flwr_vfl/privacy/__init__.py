"""What limits leakage: rotations, the invariant optimiser, noise and label flips. No Flower."""
