"""The networks, in PyTorch. Prediction imports them only to compile or to run on a GPU."""
