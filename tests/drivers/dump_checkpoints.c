/* dump_checkpoints FOLDER...
 * Prints a line for each folder: "error" and the message, or "ok" and for each tensor its name,
 * type, shape and bytes. Fields are separated by spaces, and texts and bytes are in hexadecimal. */
#include "checkpoint/checkpoint.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void print_hexadecimal(const char *data, size_t size) {
    putchar(' ');
    for (size_t i = 0; i < size; i++) {
        printf("%02x", (unsigned char)data[i]);
    }
}

static void print_tensor(const stored_tensor *tensor) {
    print_hexadecimal(tensor->name, strlen(tensor->name));
    printf(" %s ", tensor->type_name);
    for (int32_t i = 0; i < tensor->rank; i++) {
        printf("%" PRId64 ",", tensor->shape[i]);
    }
    file_drop_pages(tensor->data, tensor->bytes); /* as a load does, before it reads them again */
    print_hexadecimal(tensor->data, tensor->bytes);
}

int main(int count, char **arguments) {
    for (int i = 1; i < count; i++) {
        checkpoint opened;
        fr_error error;
        if (checkpoint_open(arguments[i], &opened, &error) == FR_OK) {
            printf("ok");
            for (size_t j = 0; j < opened.tensors.count; j++) {
                print_tensor(&opened.tensors.items[j]);
            }
        } else {
            printf("error");
            print_hexadecimal(error.message, strlen(error.message));
        }
        putchar('\n');
        checkpoint_close(&opened);
    }
    return 0;
}
