"""Training by gradient steps, on any number of replicas."""
