"""Decides what each step computes. It uses no tensors and reads no clock."""
