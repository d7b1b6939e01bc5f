"""`mvot bench`, `mvot doctor` and `mvot memory`, and the workloads that they share."""
