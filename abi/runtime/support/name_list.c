#include "support/name_list.h"

#include <stdio.h>
#include <string.h>

void name_list_add(name_list *list, const char *name) {
    size_t used = strlen(list->text);
    size_t room = sizeof list->text - used;
    int wanted = snprintf(list->text + used, room, "%s%s", list->count ? ", " : "", name);
    if ((size_t)wanted >= room) {
        memcpy(list->text + sizeof list->text - sizeof "...", "...", sizeof "...");
    }
    list->count++;
}
