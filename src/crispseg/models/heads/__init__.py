"""Networks that turn features and boxes into masks."""
