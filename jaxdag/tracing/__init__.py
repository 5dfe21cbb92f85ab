"""Tracing, jaxpr analysis and cached compilation, with every use of JAX's private API."""
