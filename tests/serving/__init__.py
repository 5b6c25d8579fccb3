"""Serving: the core by itself, and then each engine through its HTTP server."""
