"""The classic ground filters, one file each. Call them through `opengf_lib.classify`."""
