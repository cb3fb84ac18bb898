"""Compiles, allocates and launches. Nothing here knows what a convolution is."""

from miopy.runtime import environment

environment.prepare()
