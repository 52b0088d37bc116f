ferrule_add_plugin(eagle3 eagle3.c)
