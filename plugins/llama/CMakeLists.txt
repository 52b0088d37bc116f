ferrule_add_plugin(llama llama.c)
