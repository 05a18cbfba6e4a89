"""BIDS discovery, images, gradients, protocol files and derivatives."""
