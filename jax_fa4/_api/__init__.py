"""The entry points. They check a call, and hand it down as a `Problem` and its operands."""
