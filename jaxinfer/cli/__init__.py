"""The command line. Text goes to stdout, and all else to stderr. JAX is imported only once a command runs."""
