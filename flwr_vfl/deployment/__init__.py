"""Setting up, submitting to and answering in a Flower deployment."""
