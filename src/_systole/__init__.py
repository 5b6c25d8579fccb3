"""What has to load without torch or the device: the entry points, and the tables that they read.

It stands outside `torch_tpu`, because importing that package is how a user opts in to the device,
and because Google's distribution overwrites a package of that name.
"""
