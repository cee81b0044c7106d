"""Networks that find boxes and classes."""
