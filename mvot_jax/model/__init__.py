"""The transformer, its attention kernels, its adapters and its layout on devices."""
