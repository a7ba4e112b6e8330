"""What the user reads: messages, files and TensorBoard."""
