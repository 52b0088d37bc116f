/* A mistake: asking the host API for the version, which fr_registry_api also gives. */
#include <ferrule/host.h>

static volatile uint32_t runtime_version;

__attribute__((constructor)) static void note_version(void) { runtime_version = fr_abi_version(); }
