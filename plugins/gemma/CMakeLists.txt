ferrule_add_plugin(gemma gemma.c layer.c settings.c)
