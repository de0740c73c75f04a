"""The Triton kernels. Everything here runs on the device."""
