"""How much of each update survives in 16-bit weights and gradients."""
