"""`VerticalStrategy`: a training's plan and state, and fitting its final model."""
