"""Runs, comparisons and audits: their plans, keys, store and reports."""
