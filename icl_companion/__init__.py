"""A companion to Shen, Wang and Xiang (AAAI 2026) on in-context learning without independence."""
