"""What a checkpoint of format 1 or 2 relies on without holding it, worked out as it was then."""
