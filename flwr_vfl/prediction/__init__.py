"""The label holder's stored model, and how it scores and explains new rows."""
