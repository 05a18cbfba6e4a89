"""Network architectures, their training and the weight store."""
