"""Installing, and what users of the last release rely on."""
