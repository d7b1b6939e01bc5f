"""The `mvot` commands: flags become a config, and `main` calls the library."""
