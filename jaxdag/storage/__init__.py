"""Every file that jaxdag reads or writes."""
