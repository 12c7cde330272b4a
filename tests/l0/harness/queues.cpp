// Real SYCL queues like those of torch.xpu: in order, and all in the platform's default context.
#include <sycl/sycl.hpp>

static std::vector<sycl::device> gpus() {
    for (auto &platform : sycl::platform::get_platforms())
        if (platform.get_backend() == sycl::backend::ext_oneapi_level_zero)
            return platform.get_devices(sycl::info::device_type::gpu);
    return {};
}

extern "C" {

int device_count() { return static_cast<int>(gpus().size()); }

sycl::queue *make_queue(int index) { return new sycl::queue(gpus().at(index), sycl::property::queue::in_order()); }

void free_queue(sycl::queue *queue) { delete queue; }

void queue_copy(sycl::queue *queue, void *to, const void *from, size_t size) { queue->memcpy(to, from, size); }

void queue_wait(sycl::queue *queue) { queue->wait(); }

void *allocate(sycl::queue *queue, size_t size) { return sycl::malloc_device(size, *queue); }

void *allocate_pinned(sycl::queue *queue, size_t size) { return sycl::malloc_host(size, *queue); }

using Graph = sycl::ext::oneapi::experimental::command_graph<>;

Graph *begin_capture(sycl::queue *queue) {
    auto graph = new Graph(queue->get_context(), queue->get_device());
    graph->begin_recording(*queue);
    return graph;
}

void end_capture(Graph *graph) { graph->end_recording(); }

using Executable = decltype(std::declval<Graph>().finalize());

Executable *finalize(Graph *graph) { return new Executable(graph->finalize()); }

void submit_graph(sycl::queue *queue, Executable *graph) { queue->ext_oneapi_graph(*graph); }

void release(sycl::queue *queue, void *address) { sycl::free(address, *queue); }
}
