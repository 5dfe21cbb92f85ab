"""`jaxdag bench`: how fast each device is, and whether it agrees with the CPU."""
