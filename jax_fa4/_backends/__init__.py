"""The implementations of attention over a `Batch`: `xla`, `sm90` and `sm100`."""
