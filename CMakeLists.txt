cmake_minimum_required(VERSION 3.22)
project(Ferrule VERSION 0.1.0 LANGUAGES C)

option(FERRULE_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(FERRULE_WERROR "Treat warnings as errors" OFF)
set(FERRULE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO when nvcc is found")
set(FERRULE_SANITIZE "" CACHE STRING "Sanitizers for the C code, such as address,undefined")

include(cmake/Conventions.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(abi/include)
add_subdirectory(kernels)
add_subdirectory(abi/runtime)
add_subdirectory(plugins)

if(FERRULE_BUILD_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
