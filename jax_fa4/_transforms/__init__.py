"""How attention meets JAX's transformations, outermost first.

`autodiff` joins the two passes with `custom_vjp`, or `any_order` does with rules of its own, and
both get the backward one from `gradients`. `batching` turns a `vmap` into a mapped axis, and has
`_sharding` divide the pass among devices. `primitives` lowers what is left for one device. The
order matters: each layer hides from those below a transformation that they have no rule for.
"""
