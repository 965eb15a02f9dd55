"""The host's side of each kernel, for any architecture: its plan, scratch and arguments."""
