cmake_minimum_required(VERSION 3.22)
project(Ferrule VERSION 1.0.0 LANGUAGES C
    DESCRIPTION "An embeddable C runtime for model architectures")

option(FERRULE_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(FERRULE_WERROR "Treat warnings as errors" OFF)
set(FERRULE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO when nvcc is found")
set(FERRULE_CUDA_ARCHITECTURES "80;90" CACHE STRING "The GPU generations to compile for")
set(FERRULE_SANITIZE "" CACHE STRING "Sanitizers for the C code, such as address,undefined")

include(cmake/Conventions.cmake)
include(cmake/FerrulePlugin.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(abi/include)
add_subdirectory(kernels)
add_subdirectory(abi/runtime)
add_subdirectory(plugins)
add_subdirectory(adapters)
add_subdirectory(host-shims/common)
add_subdirectory(host-shims/cli)
add_subdirectory(host-shims/triton)

include(cmake/Packaging.cmake)

if(FERRULE_BUILD_TESTS)
    enable_testing()
    add_subdirectory(examples)
    add_subdirectory(tests)
endif()
