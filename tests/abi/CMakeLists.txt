# Plugins for the tests beside this file. They lie where the runtime does not look by itself.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/test-plugins)

ferrule_add_plugin(probe plugins/probe.c)
ferrule_add_plugin(random_graph plugins/random_graph.c)
ferrule_add_plugin(scripted plugins/scripted.c)
ferrule_add_plugin(pooler plugins/pooler.c)
ferrule_add_plugin(mistakes plugins/mistakes.c)
ferrule_add_plugin(gguf_table plugins/gguf_table.c)

ferrule_add_plugin(layers plugins/layers.c)
if(FERRULE_HAS_CUDA)
    target_sources(layers PRIVATE plugins/layers_cuda.cu)
    target_compile_definitions(layers PRIVATE WITH_CUDA)
endif()

foreach(fault NO_ENTRY NEWER_MINOR NEWER_MAJOR REQUIRED_HOOK BAD_SIGNATURE)
    string(TOLOWER ${fault} name)
    ferrule_add_plugin(${name} plugins/unloadable.c)
    target_compile_definitions(${name} PRIVATE FAULT=${fault})
endforeach()
target_compile_definitions(no_entry PRIVATE fr_plugin_entry=some_other_function)

# The tests compile these themselves. Here they get compile commands, for the linter.
file(GLOB released CONFIGURE_DEPENDS frozen-*/*.c pins/*.c)
add_library(released_sources OBJECT EXCLUDE_FROM_ALL ${released})
target_link_libraries(released_sources PRIVATE Ferrule::headers)
