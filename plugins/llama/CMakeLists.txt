ferrule_add_plugin(llama gguf.c llama.c)
