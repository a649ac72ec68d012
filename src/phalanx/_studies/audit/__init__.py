"""Trying to break a defence without training: its contract, and its worst input."""
