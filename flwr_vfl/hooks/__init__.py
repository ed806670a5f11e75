"""The extension points of the label holder and of a party."""
