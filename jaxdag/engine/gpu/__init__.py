"""The GPU back end: its plans, configuration and fused loops."""
