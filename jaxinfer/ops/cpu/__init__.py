"""The C++ kernels of the native route, and their build."""
