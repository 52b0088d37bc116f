# Programs through which the Python tests compare the runtime's internal functions with an oracle.
foreach(name dump_checkpoints encode_texts)
    add_executable(${name} ${name}.c)
    target_link_libraries(${name} PRIVATE ferrule_internal)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()

# It finds the plugins as an installed program does, so it stays in bin.
add_executable(fail_in_turn fail_in_turn.c faults.c)
target_link_libraries(fail_in_turn PRIVATE ferrule_internal)
add_dependencies(fail_in_turn bundled_plugins)
foreach(function mmap munmap mprotect pthread_create open stat fstat realpath scandir)
    target_link_options(fail_in_turn PRIVATE LINKER:--wrap=${function})
endforeach()

add_executable(match_patterns match_patterns.c)
target_link_libraries(match_patterns PRIVATE Ferrule::headers)
