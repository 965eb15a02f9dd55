file(GLOB sources CONFIGURE_DEPENDS host/*.cc instructions/*.cc machine/*.cc ptx/*.cc)
pybind11_add_module(_native NO_EXTRAS ${sources})
target_compile_features(_native PRIVATE cxx_std_20)
target_include_directories(_native PRIVATE .)
target_precompile_headers(_native PRIVATE instructions/decoder.h)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

# The headers that csrc/ffi found.
get_directory_property(xla_include_dir DIRECTORY ../ffi DEFINITION XLA_INCLUDE_DIR)
target_include_directories(_native SYSTEM PRIVATE "${xla_include_dir}")

# Loops over a warp's lanes become AVX2. jax_fa4/_simulator checks the CPU before it loads this.
target_compile_options(_native PRIVATE -O2 -fno-math-errno -fno-trapping-math -march=x86-64-v3)

install(TARGETS _native LIBRARY DESTINATION jax_fa4/_simulator)
