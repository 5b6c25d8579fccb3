"""The examples, and other libraries with only the device changed."""
