# Programs through which the Python tests compare the runtime's internal functions with an oracle.
foreach(name dump_checkpoints encode_texts)
    add_executable(${name} ${name}.c)
    target_link_libraries(${name} PRIVATE ferrule_internal)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()
