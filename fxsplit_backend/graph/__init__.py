"""Facts about the nodes of an FX graph: values, origins, sizes and work."""
