"""The GPU's instructions and memories, which know nothing of attention."""
