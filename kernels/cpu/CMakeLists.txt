add_library(ferrule_cpu STATIC
    attention.c backend.c bidirectional.c call.c convert.c deltas.c experts.c forward.c heads.c
    isa.c latent.c linear.c machine.c mamba2.c memory.c pool.c route.c rowwise.c sample.c
    vector/portable.c)
target_link_libraries(ferrule_cpu PUBLIC ferrule_kernels Threads::Threads)

# Only these two files may hold wider instructions; isa.c asks the processor before it uses them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    target_sources(ferrule_cpu PRIVATE vector/avx2.c vector/avx512.c)
    set_source_files_properties(vector/avx2.c PROPERTIES
        COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-mtune=haswell")
    set_source_files_properties(vector/avx512.c PROPERTIES
        COMPILE_OPTIONS "-mavx512f;-mavx512dq;-mavx512vl;-mfma;-mtune=haswell")
endif()

# Once instrumented, the unrolled tiles take over a minute to optimise fully.
if(FERRULE_SANITIZE)
    set_property(SOURCE vector/portable.c vector/avx2.c vector/avx512.c
        APPEND PROPERTY COMPILE_OPTIONS -O1)
endif()
