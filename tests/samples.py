"""Inputs that several test files share."""

from pathlib import Path

COFFEE = Path(__file__).parents[1] / "examples" / "coffee.jpg"
