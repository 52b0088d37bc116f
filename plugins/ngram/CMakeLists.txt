ferrule_add_plugin(ngram ngram.c)
