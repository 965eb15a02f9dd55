"""Divides a pass among the devices of a mesh."""
