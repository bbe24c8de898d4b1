"""Regions of an array: what a key selects, and which regions share an element."""
