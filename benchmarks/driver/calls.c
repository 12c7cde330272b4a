/* Launches of the kernel `norm` with no Python in them. */
#include <level_zero/ze_api.h>

#include "arguments.h"

int submit_many(SubmitFunction submit, void *queue, void *kernel, void *pointer, int local_bytes, int count) {
    const Param address = {KIND_POINTER, 8, 0}, integer = {KIND_SIGNED, 4, 32};
    const Param eps = {KIND_FLOAT, 4, 0}, local = {KIND_LOCAL, local_bytes, 0};
    const Param params[] = {address, address, address, integer, integer, eps, local};
    const uint64_t values[] = {(uintptr_t)pointer, (uintptr_t)pointer, (uintptr_t)pointer, 1008, 1008, 0, 0};
    const Launch launch = {{8, 1, 1}, 128, 7, params, values};
    char error[ERROR_BYTES];
    int failed = 0;
    for (int n = 0; n < count; n++)
        failed |= submit(queue, kernel, &launch, error);
    return failed;
}

int launch_many(ze_command_list_handle_t list, ze_kernel_handle_t kernel, void *pointer, int count) {
    const ze_group_count_t grid = {8, 1, 1};
    const int32_t length = 1008;
    const float eps = 1e-6f;
    int failed = 0;
    for (int n = 0; n < count; n++) {
        for (int index = 0; index < 3; index++)
            failed |= zeKernelSetArgumentValue(kernel, index, sizeof pointer, &pointer);
        failed |= zeKernelSetArgumentValue(kernel, 3, sizeof length, &length);
        failed |= zeKernelSetArgumentValue(kernel, 4, sizeof length, &length);
        failed |= zeKernelSetArgumentValue(kernel, 5, sizeof eps, &eps);
        failed |= zeCommandListAppendLaunchKernel(list, kernel, &grid, NULL, 0, NULL);
        failed |= zeCommandListAppendBarrier(list, NULL, 0, NULL);
    }
    return failed;
}
