ferrule_add_plugin(qwen3-5 deltanet.c deltanet_cpu.c gating.c qwen3_5.c)
ferrule_add_cuda_sources(qwen3-5 deltanet_cuda.cu gating_cuda.cu)
