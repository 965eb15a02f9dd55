"""The Hopper decode kernel for MLA with many heads."""
