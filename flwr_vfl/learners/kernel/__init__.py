"""The default learner: a Bayesian model on smooth and kernel features, which learns from sums."""
