"""How a party, or the label holder with its own features, learns from gradients."""
