set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${FERRULE_PLUGIN_FOLDER})

ferrule_add_plugin(llama llama/llama.c)

add_custom_target(bundled_plugins)
add_dependencies(bundled_plugins llama)
install(TARGETS llama DESTINATION ${FERRULE_PLUGIN_FOLDER})
