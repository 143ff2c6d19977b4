"""Measures the tables of docs/performance.md, and writes them into that page."""
