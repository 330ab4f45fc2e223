"""Games that adapt third-party environments and data sets to the `Game` interface."""
