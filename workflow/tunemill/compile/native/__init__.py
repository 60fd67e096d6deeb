"""A CPU bundle's native library: its kernels, tables that describe its graphs, and the runtime."""
