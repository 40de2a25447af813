"""Batch jobs: a table of inputs becomes a table of results, and a job that is stopped goes on."""
