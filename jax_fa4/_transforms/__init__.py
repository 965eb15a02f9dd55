"""How attention meets JAX's transformations, outermost first.

`autodiff` joins the two passes with `custom_vjp`. `batching` turns a `vmap` into a lane axis.
`partitioning` divides a pass among devices, as `shards` plans it. `primitives` lowers what is left
for one device. The order matters: each layer hides from those below a transformation that they
have no rule for.
"""
