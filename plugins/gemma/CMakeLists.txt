ferrule_add_plugin(gemma gemma.c gguf.c layer.c settings.c)
