"""A derivative-free trust-region search on kriging models of the loss and of every constraint."""
