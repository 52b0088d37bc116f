file(GLOB sources CONFIGURE_DEPENDS *.cu)

# The driver and cuBLASLt are opened at run time, so this loads on a machine that has neither.
add_library(ferrule-cuda MODULE ${sources})
set_target_properties(ferrule-cuda PROPERTIES
    CUDA_STANDARD 17
    CUDA_RUNTIME_LIBRARY Static
    CUDA_VISIBILITY_PRESET hidden
    BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR}
    INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
target_link_libraries(ferrule-cuda PRIVATE ferrule_kernels ${CMAKE_DL_LIBS})
target_link_options(ferrule-cuda PRIVATE -static-libstdc++)

# Contraction is off for the reason that it is in C: the bits must not depend on which copy of an
# inlined function ran.
target_compile_options(ferrule-cuda PRIVATE --fmad=false -Xcompiler=-Wall,-Wextra
    -Xcompiler=-Wno-missing-field-initializers)
if(FERRULE_WERROR)
    target_compile_options(ferrule-cuda PRIVATE -Werror=all-warnings -Xcompiler=-Werror)
endif()
ferrule_export_only(ferrule-cuda frk_cuda_backend)

install(TARGETS ferrule-cuda DESTINATION lib)
