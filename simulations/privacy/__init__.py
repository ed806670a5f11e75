"""The privacy figures of ``docs/privacy.md``, and the experiments of Semenov et al. (2024)."""
