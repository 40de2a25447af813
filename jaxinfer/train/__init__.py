"""Training a drafter, a student or a quantized model on what a teacher computes."""
