"""The capture format: its files, its layouts and its vocabulary."""
