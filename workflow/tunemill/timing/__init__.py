"""Taking timings, here or on a device behind RPC."""
