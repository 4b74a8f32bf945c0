// A back end that makes base.c a GPU, linked in as ggml's Vulkan is.
#include <stdbool.h>
#include <stdlib.h>

extern bool is_device;

void *ggml_backend_vk_reg(void) {
    is_device = true;
    return getenv("STUB_NO_DRIVER") ? NULL : &is_device;
}
