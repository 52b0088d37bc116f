ferrule_add_plugin(granite audio.c gguf.c granite.c resample.c switch.c transcript.c)
target_link_libraries(granite PRIVATE dependency::utf8proc)
