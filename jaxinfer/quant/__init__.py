"""How one matrix is quantized, and the operations that take a weight of any kind."""
