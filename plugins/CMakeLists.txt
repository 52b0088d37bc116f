set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${FERRULE_PLUGIN_FOLDER})

ferrule_add_plugin(llama llama/llama.c)
ferrule_add_plugin(gemma gemma/gemma.c gemma/layer.c gemma/settings.c)

add_custom_target(bundled_plugins)
add_dependencies(bundled_plugins llama gemma)
install(TARGETS llama gemma DESTINATION ${FERRULE_PLUGIN_FOLDER})
