"""The label holder's models on top of the parties' embeddings."""
