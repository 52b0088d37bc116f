# Enables the CUDA language as FERRULE_CUDA asks, and sets FERRULE_HAS_CUDA.

set(FERRULE_HAS_CUDA OFF)
set(oldest_cuda 12.1)

if(FERRULE_CUDA STREQUAL "AUTO")
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
        find_package(CUDAToolkit ${oldest_cuda} QUIET)
    endif()
    if(CUDAToolkit_FOUND)
        set(FERRULE_HAS_CUDA ON)
    else()
        message(STATUS "No CUDA backend: there is no working nvcc of version ${oldest_cuda} or later")
    endif()
elseif(FERRULE_CUDA)
    set(FERRULE_HAS_CUDA ON)
endif()

if(FERRULE_HAS_CUDA)
    set(CMAKE_CUDA_ARCHITECTURES ${FERRULE_CUDA_ARCHITECTURES})
    enable_language(CUDA)
    # The kernels that only sm_90 runs need a target of their own, which leaves no PTX for later GPUs.
    # CMake 3.24 refuses its name until the language is enabled.
    list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-real$" "90a-real")
    list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90a-real;90-virtual")
    find_package(CUDAToolkit ${oldest_cuda} REQUIRED)
endif()

# Gives a plugin these sources and the macro WITH_CUDA, if the build has CUDA. It takes in the
# runtime library, which opens the driver only on first use, so it still loads where there is none.
function(ferrule_add_cuda_sources plugin)
    if(NOT FERRULE_HAS_CUDA)
        return()
    endif()
    target_sources(${plugin} PRIVATE ${ARGN})
    target_compile_definitions(${plugin} PRIVATE WITH_CUDA)
    set_target_properties(${plugin} PROPERTIES
        CUDA_STANDARD 17
        CUDA_RUNTIME_LIBRARY Static
        CUDA_VISIBILITY_PRESET hidden)
    target_link_options(${plugin} PRIVATE -static-libstdc++)
    # Contraction is off for the reason that it is in C.
    set(options --fmad=false -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
    if(FERRULE_WERROR)
        list(APPEND options -Werror=all-warnings -Xcompiler=-Werror)
    endif()
    target_compile_options(${plugin} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
endfunction()
