"""Keeps each router's choice of experts, and replays it in a reference."""
