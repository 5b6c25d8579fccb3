"""The private names of Google's backend that Helion imports, over our bridge to JAX."""
