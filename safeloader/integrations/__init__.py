"""Covering loaders that someone else builds, and errors that come after the loader has done its part."""
