"""The party: its handlers, its private store, and what it agrees to release."""
