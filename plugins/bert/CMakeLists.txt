ferrule_add_plugin(bert bert.c)
