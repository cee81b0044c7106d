"""How the shipped weights are made. See README.md here."""
