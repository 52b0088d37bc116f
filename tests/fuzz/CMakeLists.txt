# Each fuzz_NAME.c is one libFuzzer target. Every other source here is a helper that they all get.
file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
file(GLOB helpers CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM helpers ${targets})

if(NOT FERRULE_SANITIZE MATCHES fuzzer)
    # Compiled all the same, so that they keep up with the code and the linter has their commands.
    add_library(fuzz_sources OBJECT ${targets} ${helpers})
    target_link_libraries(fuzz_sources PRIVATE ferrule_internal)
    return()
endif()

# The kernels' loops would take most of the time to count, and parse nothing.
target_compile_options(ferrule_cpu PRIVATE -fno-sanitize=fuzzer-no-link)

# What the engine does depends on timing and on free memory, so a seeded run would not repeat.
file(GLOB timed ${PROJECT_SOURCE_DIR}/abi/runtime/engine/*.c)
list(FILTER timed EXCLUDE REGEX /settings.c$)
set_property(SOURCE ${timed} TARGET_DIRECTORY ferrule_internal
    APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)

add_library(fuzz_helpers OBJECT ${helpers})
target_compile_options(fuzz_helpers PRIVATE -fno-sanitize=fuzzer-no-link)
target_link_libraries(fuzz_helpers PUBLIC ferrule_internal)
target_link_options(fuzz_helpers PUBLIC -fsanitize=fuzzer LINKER:--wrap=file_map,--wrap=file_unmap)

add_custom_target(fuzzers)
foreach(source ${targets})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE fuzz_helpers)
    add_dependencies(fuzzers ${name} bundled_plugins)
endforeach()
