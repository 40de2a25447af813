"""Models as pure functions: one decoder, and a small file for each family."""
