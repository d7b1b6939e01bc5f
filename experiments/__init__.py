"""The `mvot` commands: flags become a job, and one function hands it to the library."""
