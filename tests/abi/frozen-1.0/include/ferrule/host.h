/* Everything that a program needs to run models. base.h has the rules common to all calls.
 *
 * Each function names who may call it:
 *   [any]    any thread, at any time, also at once.
 *   [owner]  one thread at a time for each handle; which thread may change between calls.
 *            A model and its steps count as one handle.
 * No handle may be used while it is being destroyed. Destroying NULL does nothing. */
#ifndef FERRULE_HOST_H
#define FERRULE_HOST_H

#include <ferrule/base.h>
#include <ferrule/host/adapter.h>
#include <ferrule/host/buffer.h>
#include <ferrule/host/embedder.h>
#include <ferrule/host/engine.h>
#include <ferrule/host/lifecycle.h>
#include <ferrule/host/model.h>
#include <ferrule/host/prompt.h>
#include <ferrule/host/sampling.h>
#include <ferrule/host/step.h>
#include <ferrule/host/text.h>

#endif
