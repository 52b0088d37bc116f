set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${FERRULE_PLUGIN_FOLDER})

ferrule_add_plugin(llama llama/llama.c)
ferrule_add_plugin(gemma gemma/gemma.c gemma/layer.c gemma/settings.c)
ferrule_add_plugin(granite granite/granite.c granite/switch.c granite/audio.c granite/resample.c
    granite/transcript.c)
target_link_libraries(granite PRIVATE dependency::utf8proc)
ferrule_add_plugin(nemotron-h nemotron-h/nemotron_h.c)
ferrule_add_plugin(eagle3 eagle3/eagle3.c)
ferrule_add_plugin(ngram ngram/ngram.c)

set(plugins llama gemma granite nemotron-h eagle3 ngram)
add_custom_target(bundled_plugins)
add_dependencies(bundled_plugins ${plugins})
install(TARGETS ${plugins} DESTINATION ${FERRULE_PLUGIN_FOLDER})
