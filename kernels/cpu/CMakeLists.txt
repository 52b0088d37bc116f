add_library(ferrule_cpu STATIC
    attention.c backend.c bidirectional.c call.c convert.c deltas.c experts.c forward.c heads.c
    isa.c latent.c linear.c machine.c mamba2.c memory.c pool.c route.c rowwise.c sample.c staging.c
    vector/portable.c)
target_link_libraries(ferrule_cpu PUBLIC ferrule_kernels Threads::Threads)

# Only these files may hold wider instructions; isa.c asks the processor before it uses them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    set(wide_sources
        vector/amx.c vector/avx2.c vector/avx512.c vector/avx512_bf16.c vector/avx512_vnni.c)
    target_sources(ferrule_cpu PRIVATE ${wide_sources})
    set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    set_property(SOURCE vector/avx2.c PROPERTY COMPILE_OPTIONS ${avx2})
    set_property(SOURCE vector/avx512.c PROPERTY COMPILE_OPTIONS ${avx512})
    set_property(SOURCE vector/avx512_bf16.c PROPERTY COMPILE_OPTIONS ${avx512} -mavx512bf16)
    set_property(SOURCE vector/avx512_vnni.c PROPERTY COMPILE_OPTIONS ${avx512} -mavx512vnni)
    set_property(SOURCE vector/amx.c
        PROPERTY COMPILE_OPTIONS ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
endif()

# Once instrumented, the unrolled tiles take over a minute to optimise fully.
if(FERRULE_SANITIZE)
    set_property(SOURCE vector/portable.c ${wide_sources} APPEND PROPERTY COMPILE_OPTIONS -O1)
endif()
