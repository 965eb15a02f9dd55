"""CuTe DSL kernels. Only this package imports `cutlass`, and only a cache miss imports it."""
