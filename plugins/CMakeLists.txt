set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${FERRULE_PLUGIN_FOLDER})
add_custom_target(bundled_plugins)

# Each folder defines the plugin that it is named after.
file(GLOB definitions CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(definition ${definitions})
    get_filename_component(folder ${definition} DIRECTORY)
    get_filename_component(plugin ${folder} NAME)
    add_subdirectory(${plugin})
    add_dependencies(bundled_plugins ${plugin})
    install(TARGETS ${plugin} DESTINATION ${FERRULE_PLUGIN_FOLDER})
endforeach()
