"""From a scanner's folder to a BIDS participant."""
