"""Reading each side's own file, matching ids, preparing features and writing safe output."""
