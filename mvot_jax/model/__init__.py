"""The Chameleon transformer, its attention patterns and its sharding."""
