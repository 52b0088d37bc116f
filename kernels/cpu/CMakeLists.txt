add_library(ferrule_cpu INTERFACE)
target_link_libraries(ferrule_cpu INTERFACE ferrule_kernels Threads::Threads)
