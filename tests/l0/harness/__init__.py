"""Intel's real driver and SYCL runtime on a simulated GPU, for the tests and the driver benchmark."""
