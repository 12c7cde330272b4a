"""The Triton kernels. Parameters come in the order that `Device.launch` takes: tensors, scalars, constants."""
