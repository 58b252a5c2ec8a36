"""The cache on disk, and writing a file whole."""
