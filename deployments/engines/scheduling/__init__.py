"""Decides what each step of the torch engine computes. It uses no tensors and reads no clock."""
