"""Choosing how many packs follow each pattern of lengths."""
