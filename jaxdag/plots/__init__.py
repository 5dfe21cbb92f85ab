"""Figures of results, drawn with matplotlib, and tables for a paper."""
