"""The label holder's target, its checks and its split."""
