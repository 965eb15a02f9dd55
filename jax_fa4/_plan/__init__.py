"""From a call's operands to flat arrays, and from those to the tiles that kernels work on."""
