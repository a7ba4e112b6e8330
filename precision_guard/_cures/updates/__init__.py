"""Updates in fp32, for tensors that are stored in 16 bits."""
