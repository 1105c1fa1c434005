"""Running tools in confined processes."""
