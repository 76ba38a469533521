"""ReliefNet, this study's filter: a U-Net classifies the lowest point of each 1 m cell, then an MLP every point."""
