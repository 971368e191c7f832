"""Engines take and yield token ids."""
