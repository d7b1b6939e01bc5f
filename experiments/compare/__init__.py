"""`mvot compare`: tables and plots over runs and seeds."""
