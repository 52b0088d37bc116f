set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${FERRULE_PLUGIN_FOLDER})

ferrule_add_plugin(lora lora/lora.c lora/composed.c lora/endings.c lora/peft.c)
ferrule_add_plugin(projector projector/projector.c projector/stages.c projector/text.c)
ferrule_add_plugin(shadow-residual shadow-residual/shadow_residual.c)

set(adapters lora projector shadow-residual)
add_dependencies(bundled_plugins ${adapters})
install(TARGETS ${adapters} DESTINATION ${FERRULE_PLUGIN_FOLDER})
