"""Pretrained models and real text."""
