// Puts Level Zero kernels on a SYCL queue, in order with the queue's other work.
// It is built once for each major version of libsycl, and serves every signature. No exception leaves it.

#include <cstdio>
#include <stdexcept>

#include <sycl/sycl.hpp>
#include <sycl/ext/oneapi/backend/level_zero.hpp>

#include "arguments.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr auto level_zero = sycl::backend::ext_oneapi_level_zero;
// The Python side destroys the Level Zero objects, at a time that it chooses.
constexpr auto keep = sycl::ext::oneapi::level_zero::ownership::keep;

struct Wrapped {
    sycl::device device;
    sycl::context context;
    sycl::kernel_bundle<sycl::bundle_state::executable> bundle;
    sycl::kernel kernel;
    bool captured = false; // by a graph, which may replay it at any time
};

template <typename Body> int guarded(char *error, Body body) noexcept {
    try {
        body();
        return 0;
    } catch (const std::exception &failure) {
        std::snprintf(error, ERROR_BYTES, "%s", failure.what());
    } catch (...) {
        std::snprintf(error, ERROR_BYTES, "an exception of unknown type");
    }
    return 1;
}

void bind(sycl::handler &handler, int index, const Param &param, uint64_t value) {
    if (param.kind == KIND_LOCAL) {
        sycl::local_accessor<uint8_t, 1> memory(param.size_bytes, handler);
        handler.set_arg(index, memory);
    } else if (param.kind == KIND_POINTER || param.kind == KIND_NULL) {
        handler.set_arg(index, reinterpret_cast<void *>(value));
    } else if (param.size_bytes == 1) {
        handler.set_arg(index, static_cast<uint8_t>(value));
    } else if (param.size_bytes == 2) {
        handler.set_arg(index, static_cast<uint16_t>(value));
    } else if (param.size_bytes == 4) {
        handler.set_arg(index, static_cast<uint32_t>(value));
    } else {
        handler.set_arg(index, static_cast<uint64_t>(value));
    }
}

} // namespace

EXPORT int xpu_core_native_handles(sycl::queue *queue, void **context, void **device, char *error) {
    return guarded(error, [&] {
        if (queue->get_backend() != level_zero)
            throw std::runtime_error("the queue does not run on Level Zero; check ONEAPI_DEVICE_SELECTOR");
        *context = sycl::get_native<level_zero>(queue->get_context());
        *device = sycl::get_native<level_zero>(queue->get_device());
    });
}

EXPORT int xpu_core_wrap(sycl::queue *queue, ze_module_handle_t module, ze_kernel_handle_t kernel, Wrapped **wrapped,
                         char *error) {
    return guarded(error, [&] {
        auto context = queue->get_context();
        auto bundle = sycl::make_kernel_bundle<level_zero, sycl::bundle_state::executable>({module, keep}, context);
        *wrapped = new Wrapped{queue->get_device(), context, bundle,
                               sycl::make_kernel<level_zero>({bundle, kernel, keep}, context)};
    });
}

EXPORT int xpu_core_unwrap(Wrapped *wrapped, char *error) {
    return guarded(error, [&] { delete wrapped; });
}

EXPORT int xpu_core_is_captured(Wrapped *wrapped) { return wrapped->captured; }

EXPORT int xpu_core_submit(sycl::queue *queue, Wrapped *wrapped, const Launch *launch, char *error) {
    return guarded(error, [&] {
        if (queue->get_device() != wrapped->device || queue->get_context() != wrapped->context)
            throw std::runtime_error("the stream belongs to another device or context than the kernel was loaded on");
        // SYCL lists dimensions from slowest to fastest, the reverse of Level Zero.
        const size_t width = launch->group_size;
        const sycl::nd_range<3> range({launch->grid[2], launch->grid[1], launch->grid[0] * width}, {1, 1, width});
        if (queue->ext_oneapi_get_state() == sycl::ext::oneapi::experimental::queue_state::recording)
            wrapped->captured = true;
        queue->submit([&](sycl::handler &handler) {
            for (size_t index = 0; index < launch->count; index++)
                bind(handler, static_cast<int>(index), launch->params[index], launch->values[index]);
            handler.parallel_for(range, wrapped->kernel);
        });
    });
}
