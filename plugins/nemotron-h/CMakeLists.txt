ferrule_add_plugin(nemotron-h gguf.c nemotron_h.c)
