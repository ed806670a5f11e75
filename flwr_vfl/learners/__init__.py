"""The models that a party, or the label holder with its own features, trains."""
