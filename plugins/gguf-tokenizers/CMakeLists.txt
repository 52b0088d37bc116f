ferrule_add_plugin(gguf-tokenizers gguf_tokenizers.c)
