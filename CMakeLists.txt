cmake_minimum_required(VERSION 3.24)
project(jax_fa4 LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# CI adds CMAKE_COMPILE_WARNING_AS_ERROR. Users' builds survive a newer compiler's warnings.
add_compile_options(-Wall -Wextra)

add_subdirectory(csrc/ffi)
# The simulator links the kernels' host launchers itself, and knows only x86-64's relocations.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_subdirectory(csrc/simulator)
endif()
