ferrule_find(cmocka libcmocka-dev cmocka.h cmocka)

add_subdirectory(unit)
add_subdirectory(abi)
add_subdirectory(validate)
add_subdirectory(drivers)
add_subdirectory(fuzz)

# The unrolled tiles take minutes to instrument, and neither parse nor synchronise.
if(FERRULE_SANITIZE MATCHES "fuzzer|thread")
    file(GLOB tiles ${PROJECT_SOURCE_DIR}/kernels/cpu/vector/*.c)
    set_property(SOURCE ${tiles} TARGET_DIRECTORY ferrule_cpu
        APPEND PROPERTY COMPILE_OPTIONS -O0 -fno-sanitize=all)
endif()
