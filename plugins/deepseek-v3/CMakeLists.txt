ferrule_add_plugin(deepseek-v3 deepseek_v3.c)
