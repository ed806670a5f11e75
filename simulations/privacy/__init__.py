"""The privacy figures of ``docs/results.md``, and the experiments of Semenov et al. (2024)."""
