"""Defending a real federation, whatever framework carries its messages."""
