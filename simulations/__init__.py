"""The papers' experiments and the benchmarks. Run each as ``python -m simulations.NAME``."""
