"""Attention with arrays over all scores (a mask, a bias, dropout), which other interfaces have."""
