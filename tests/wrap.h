/* Standing in for a function, with the linker's --wrap. */
#ifndef FERRULE_TESTS_WRAP_H
#define FERRULE_TESTS_WRAP_H

/* Declares both of the linker's names for a function, and opens the wrapper's definition. */
#define WRAP(type, name, ...)                                                                      \
    type real_##name(__VA_ARGS__) __asm__("__real_" #name);                                        \
    type wrap_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                        \
    type wrap_##name(__VA_ARGS__)

#endif
