"""Runs, comparisons and audits: their settings, results and reports."""
