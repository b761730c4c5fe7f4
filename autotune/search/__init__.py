"""The search: samplers, the store of trials, and the driver."""
