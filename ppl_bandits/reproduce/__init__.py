"""The experiments of the papers that the package follows."""
