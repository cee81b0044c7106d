"""Overlays, cutouts, text tables and HTML views."""
