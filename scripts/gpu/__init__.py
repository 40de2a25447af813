"""Parts of the scripts that check the GPU kernels."""
