"""Parsing, labelling and validating tables of observations."""
