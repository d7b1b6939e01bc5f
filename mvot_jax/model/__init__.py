"""The transformer, its attention kernels, its adapters and its sharding over devices."""
