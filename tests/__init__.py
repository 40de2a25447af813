import gc

# As the command line does. Tracing makes many objects, and most of them need no collection.
# This is not in conftest.py, as the tests' own subprocesses need it too.
gc.set_threshold(100_000)
