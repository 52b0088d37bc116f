/* A comma-separated list of names for a message, which ends in "..." once it is too long. */
#ifndef FERRULE_SUPPORT_NAME_LIST_H
#define FERRULE_SUPPORT_NAME_LIST_H

typedef struct name_list {
    char text[1024]; /* may start out holding a prefix */
    int count;
} name_list;

void name_list_add(name_list *list, const char *name);

#endif
