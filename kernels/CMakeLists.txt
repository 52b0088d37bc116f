add_library(ferrule_kernels INTERFACE)
target_include_directories(ferrule_kernels INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferrule_kernels INTERFACE Ferrule::headers m)

add_subdirectory(cpu)
if(FERRULE_HAS_CUDA)
    add_subdirectory(cuda)
endif()
