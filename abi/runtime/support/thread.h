/* Starting the library's own threads. */
#ifndef FERRULE_SUPPORT_THREAD_H
#define FERRULE_SUPPORT_THREAD_H

#include <pthread.h>
#include <stdbool.h>

/* The thread takes none of the host's signals. False if the system refuses it. */
bool thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

#endif
