"""What runs a pass on one device. `registry` lists the backends, and `choice` picks one."""
