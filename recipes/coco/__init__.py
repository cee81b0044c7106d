"""The recipe for the bundled COCO models."""
