"""dQ of a wide head on Hopper."""
