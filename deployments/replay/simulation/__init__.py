"""A cluster on a virtual clock, made of the real router and schedulers."""
