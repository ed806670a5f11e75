"""Run attacks against a copy of a job, and write the report."""
