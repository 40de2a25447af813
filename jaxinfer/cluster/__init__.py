"""Batch jobs on Ray Data, and serving on Ray Serve. It needs the `ray` extra."""
