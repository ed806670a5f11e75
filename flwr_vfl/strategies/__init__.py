"""The label holder: `VerticalStrategy`, its training state, its model and predictions."""
