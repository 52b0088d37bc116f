ferrule_add_plugin(nemotron-h nemotron_h.c)
