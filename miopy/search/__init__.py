"""Chooses what runs: verifies and times candidates, tunes them, and holds all find-mode policy."""
