"""The HTTP face of a service: its routes, who may use them, its metrics and its processes."""
