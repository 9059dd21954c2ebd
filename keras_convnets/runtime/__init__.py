"""Running a network on this machine: kernels, replicas and workarounds."""
