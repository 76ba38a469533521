# The default: shipped weights on fixed windows of the test sites, and a brief training.
# These are the values in each notebook's parameters cell, so nothing needs setting.
profile: laptop
