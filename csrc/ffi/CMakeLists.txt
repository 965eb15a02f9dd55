# A handler never runs on a jaxlib older than its headers, so pyproject.toml builds against the
# oldest that we support. XLA promises to accept it in newer ones for 12 months.
if(NOT XLA_INCLUDE_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib_folder
    OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
  set(XLA_INCLUDE_DIR "${jaxlib_folder}/include")
endif()

pybind11_add_module(_ffi NO_EXTRAS handler.cc libraries.cc write_rows.cc)
target_compile_features(_ffi PRIVATE cxx_std_17)
target_include_directories(_ffi SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(_ffi PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _ffi LIBRARY DESTINATION jax_fa4/_runtime)
