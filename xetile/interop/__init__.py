"""Moving arrays to and from the device, and standing in for dpnp.matmul. Its public names are in `xetile`."""
