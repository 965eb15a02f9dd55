"""What every layer shares: the problem, the operand table, and what host and kernel agree on."""
