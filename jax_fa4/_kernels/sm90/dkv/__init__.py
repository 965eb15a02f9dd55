"""dK and dV of a wide head on Hopper."""
