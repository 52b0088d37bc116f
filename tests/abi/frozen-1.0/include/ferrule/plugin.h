/* Everything that a plugin needs. base.h has the rules common to all calls.
 *
 * A plugin exports one function, links to nothing of Ferrule's, and reaches every service through
 * the handle that it is given. It is never unloaded, and may be registered with several runtimes
 * in one process, so it keeps no changing global state. Its code runs in four roles:
 *   [register]  inside fr_plugin.register_all. Start no thread and touch no device.
 *   [build]     inside fr_architecture.build or a hook, on the thread that is opening a model.
 *               Several models may be opening at once.
 *   [step]      inside a layer's function, on the thread that submits a step. Do not allocate, and
 *               do not wait for the device.
 *   [any]       inside a function that a hook made for one model, on any threads at once. */
#ifndef FERRULE_PLUGIN_H
#define FERRULE_PLUGIN_H

#include <ferrule/base.h>
#include <ferrule/plugin/config.h>
#include <ferrule/plugin/graph.h>
#include <ferrule/plugin/layer.h>
#include <ferrule/plugin/registration.h>

#endif
