"""Turns score and mask functions, and the arguments that are special cases of them, into `Mods`."""
